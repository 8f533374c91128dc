"""Run a program's host code on the CPU, and hand its commands to a simulator."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stepwell.sdk.runtime import Artifact, CpuExecutable, Frame, Sizes
from stepwell.targets.npu.runtime import abi
from stepwell.targets.npu.runtime.chip import Chip
from stepwell.targets.npu.runtime.simulator import Simulator
from stepwell.targets.npu.runtime.timeline import Timeline

REQUIREMENT = "npu:"  # starts the last requirement, which describes the chip. The others are the host's.
_Word = ctypes.c_int64
_Kernel = ctypes.CFUNCTYPE(None, _Word, _Word, _Word, _Word)


@dataclass
class _Call:
    simulator: Simulator
    names: Sequence[str]  # of each launch's kernel
    error: BaseException | None = None  # kept for later, since an exception cannot pass through compiled code


class _Thread(threading.local):
    """The call that a thread is making. Host code runs on its caller's thread, so each call has a chip to itself."""

    call: _Call
    watched: Simulator | None = None


_thread = _Thread()


def _launch(frame: int, kernel: int, words: int, number: int) -> None:
    call, host = _thread.call, Frame(frame)
    if host.is_stopped:
        return
    try:
        before = call.simulator.timeline.seconds.get(number, 0)
        with call.simulator.kernel(call.names[number], number):
            _Kernel(kernel)(words, 0, 1, 0)
            if call.error:
                raise call.error
        host.add_time(number, call.simulator.timeline.seconds[number] - before)
    except BaseException as error:
        call.error = error
        host.stop()


def _command(name: str, words: int, count: int) -> int:
    call = _thread.call
    try:
        return 0 if call.error else call.simulator.execute(name, (_Word * count).from_address(words)[:])
    except BaseException as error:
        call.error = error
        return 0


_CALLBACKS: dict[str, Any] = {abi.LAUNCH: ctypes.CFUNCTYPE(None, *[_Word] * 4)(_launch)}
_CALLBACKS |= {
    abi.function(name): ctypes.CFUNCTYPE(_Word, _Word, _Word)(functools.partial(_command, name))
    for name in abi.COMMANDS
}


class NpuExecutable(CpuExecutable):
    may_use_openmp = False  # the simulator calls OpenBLAS, which warns of a hang inside a parallel region

    @staticmethod
    def missing(requirements: Sequence[str]) -> list[str]:
        return CpuExecutable.missing(requirements[:-1])

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self.chip = Chip.parse(artifact.requirements[-1].removeprefix(REQUIREMENT))
        names = [launch.kernel for launch in artifact.main.launches]
        self.run = functools.partial(self._run, self.run, names)

    def function(self, name: str) -> int | None:
        return ctypes.cast(_CALLBACKS[name], ctypes.c_void_p).value if name in _CALLBACKS else super().function(name)

    def _run(self, host: Callable[..., Sizes], names: Sequence[str], *arguments: Any) -> Sizes:
        call = _thread.call = _Call(_thread.watched or Simulator(self.chip, keeps_events=False), names)
        sizes = host(*arguments)
        if call.error:
            raise call.error
        return sizes

    @contextmanager
    def simulation(self) -> Iterator[Timeline]:
        """Record the calls that this thread makes."""
        _thread.watched = Simulator(self.chip)
        try:
            yield _thread.watched.timeline
        finally:
            _thread.watched = None
