"""The functions that a host function calls. They gather its launches, and submit them when it must read a result."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stepwell.runtime.cpu.interrupts import diverting_interrupts
from stepwell.runtime.gpu import abi
from stepwell.runtime.gpu.device import Command, Copy, Dispatch, Queue
from stepwell.runtime.gpu.kernel import Kernel

_Word = ctypes.c_int64
_MEASURED = 8  # the values of its symbols for which a kernel's sizes are remembered


class LoadedKernel:
    """A kernel on a device, with what makes its launches quick: most repeat the sizes of an earlier one."""

    def __init__(self, kernel: Kernel, function: Any) -> None:
        count = kernel.symbols + len(kernel.operand_bytes)
        self.kernel, self.function = kernel, function
        self.words_at, self.unpack = (_Word * count).from_address, struct.Struct(f"{count}q").unpack
        self.measure = functools.lru_cache(_MEASURED)(kernel.measure)


class Stretch(NamedTuple):
    """Commands, and the check that follows them, if any."""

    commands: list[Command]
    flag: int = 0
    check: int = 0


def is_set(queue: Queue, flag: int) -> bool:
    value = ctypes.c_uint8()
    queue.download(ctypes.addressof(value), flag, 1)
    return bool(value.value & 1)


class Recorder:
    """Gathers and submits the commands of one call.

    Once `status` is the number of a check or a measurement, it skips everything until it meets that again.
    """

    def __init__(self, queue: Queue, launches: Sequence[LoadedKernel], times: Any) -> None:
        self._queue, self._launches, self._times = queue, launches, times
        self._pending: list[Command] = []
        self._error: BaseException | None = None
        self.status = 0
        self.stretches: list[Stretch] | None = []  # all that the call did, unless that depends on data

    def run(self, function: Callable[[Any], None], frame: Any) -> None:
        self._frame = frame
        _running[ctypes.addressof(frame)] = self
        try:
            with diverting_interrupts(self.fail):
                function(frame)
        finally:
            del _running[ctypes.addressof(frame)]
        if self._error:
            raise self._error
        self._flush()

    def fail(self, error: BaseException) -> None:
        """Keep an error for the end of the call. It cannot pass through compiled code, which now runs idly."""
        self._error = self._error or error

    def _flush(self, flag: int = 0, check: int = 0) -> None:
        commands, self._pending = self._pending, []
        if self.stretches is not None:
            self.stretches.append(Stretch(commands, flag, check))
        self._submit(commands)

    def _submit(self, commands: Sequence[Command]) -> None:
        if self._times is None:
            self._queue.submit(commands)
            return
        for command in commands:
            nanoseconds = self._queue.nanoseconds(command)
            if isinstance(command, Dispatch):
                self._times[command.number] += nanoseconds

    def _readable(self, address: int) -> int:
        """Where to download what the host function knows by an address. A subclass may give it addresses of its own."""
        return address

    def launch(self, address: int, number: int) -> None:
        if not self.status:
            loaded = self._launches[number]
            kernel, words = loaded.kernel, loaded.unpack(loaded.words_at(address))
            blocks, sizes = loaded.measure(words[: kernel.symbols])
            if blocks:
                self._pending.append(Dispatch(kernel, loaded.function, blocks, words, sizes, number))

    def copy(self, size: int, source: int, destination: int) -> None:
        if not self.status and size > 0:
            self._pending.append(Copy(destination, source, size))

    def check(self, flag: int, number: int) -> None:
        if not self.status:
            self._flush(flag, number)
            self.status = 0 if is_set(self._queue, self._readable(flag)) else number

    def test(self, flag: int) -> bool:
        self.stretches = None
        self._flush()
        return not self.status and is_set(self._queue, self._readable(flag))

    def measure(self, values: int, first: int, count: int, number: int) -> None:
        self.stretches = None
        if not self.status:
            self._flush()
            self._queue.download(ctypes.addressof(self._frame) + 8 * first, self._readable(values), 8 * count)
        self.status = 0 if self.status == number else self.status or number


_running: dict[int, Recorder] = {}  # by the address of their frames


def _callback(method: Callable[..., Any], arguments: int) -> Any:
    def call(frame: int, *words: int) -> bool:
        recorder = _running[frame]
        try:
            return not recorder._error and bool(method(recorder, *words))
        except BaseException as error:
            recorder.fail(error)
            return False

    return ctypes.CFUNCTYPE(ctypes.c_bool, *[_Word] * (1 + arguments))(call)


_CALLBACKS = {
    abi.LAUNCH: _callback(Recorder.launch, 2),
    abi.CHECK: _callback(Recorder.check, 2),
    abi.MEASURE: _callback(Recorder.measure, 4),
    abi.COPY: _callback(Recorder.copy, 3),
    abi.TEST: _callback(Recorder.test, 1),
}


def runtime_function(name: str) -> int | None:
    return ctypes.cast(_CALLBACKS[name], ctypes.c_void_p).value if name in _CALLBACKS else None
