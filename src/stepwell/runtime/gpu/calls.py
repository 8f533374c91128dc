"""Call a host function whose kernels run on a GPU."""

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Entry
from stepwell.runtime.cpu import abi as cpu
from stepwell.runtime.cpu.executable import HostFunction
from stepwell.runtime.executable import Allocate, Sizes
from stepwell.runtime.gpu.abi import Interface
from stepwell.runtime.gpu.device import Block, Copy, Device, Queue
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.runtime.gpu.recorder import Recorder, Stretch, is_set

REMEMBERED_CALLS = 64
VECTOR_ALIGNMENT = 16  # kernels read whole vectors
_serial = itertools.count()


class GpuWeights:
    def __init__(self, device: Device, held: Sequence[Block]) -> None:
        self._device, self.held, self.serial = device, held, next(_serial)
        self.table = (ctypes.c_int64 * len(held))(*(block.address for block in held))

    @property
    def blocks(self) -> Sequence[Bytes]:
        copies = [np.empty(block.size, np.uint8) for block in self.held]
        with self._device.entered():
            for copy, block in zip(copies, self.held):
                self._device.queue(None).download(copy.ctypes.data, block.address, block.size)
        return copies


class _Workspace:
    """The arena and the copies of operands for one queue. Its calls run in turn, so all programs share these."""

    def __init__(self, device: Device, queue: Queue) -> None:
        self._device, self._queue = device, queue
        self._blocks: dict[int | str, Block] = {}
        self.replays: weakref.WeakKeyDictionary[Any, dict[Any, _Replay]] = weakref.WeakKeyDictionary()  # by function

    def address(self, key: int | str, size: int, kept: int = 0) -> int:
        old = self._blocks.get(key)
        if old is None or old.size < size:
            self._blocks[key] = self._device.allocate(size)
            if old:
                self.replays.clear()  # they hold the old block's address, and would keep it alive
            if old and kept:
                self._queue.submit([Copy(self._blocks[key].address, old.address, kept)])
        return self._blocks[key].address


_workspaces: weakref.WeakValueDictionary[Queue, _Workspace] = weakref.WeakValueDictionary()


@dataclass
class _Replay:
    """The commands of one call. A call with the same sizes and addresses repeats them, without the host function."""

    queue: Queue
    stretches: list[Stretch]
    recorded: list[Callable[[], None]] = field(default_factory=list)

    def run(self) -> int:
        """Submit the commands again. Return the number of the check that failed, or 0."""
        self.recorded = self.recorded or [self.queue.record(stretch.commands) for stretch in self.stretches]
        for submit, (_, flag, check) in zip(self.recorded, self.stretches):
            submit()
            if check and not is_set(self.queue, flag):
                return check
        return 0


class DeviceFunction(HostFunction):
    def __init__(
        self,
        library: Any,
        name: str,
        entry: Entry,
        interface: Interface,
        device: Device,
        kernels: dict[str, tuple[Kernel, Any]],
    ) -> None:
        super().__init__(library, name, entry)
        self._device, self._element_bytes = device, interface.element_bytes
        self._launches = [kernels[kernel] for kernel in interface.kernels]
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)
        self._workspaces: dict[Queue, _Workspace] = {}

    def _workspace(self, queue: Queue) -> _Workspace:
        if queue not in self._workspaces:
            self._workspaces[queue] = _workspaces.setdefault(queue, _Workspace(self._device, queue))
        return self._workspaces[queue]

    def _bytes(self, sizes: Sizes, number: int) -> int:
        return math.prod((sizes.inputs + sizes.outputs)[number]) * self._element_bytes[number]

    def run(
        self,
        sizes: Sizes,
        addresses: list[int],
        allocate: Allocate,
        weights: GpuWeights,
        queue: Queue,
        resident: Sequence[bool],
        times: Any = None,
    ) -> Sizes:
        """Run one call on a queue, and return its final sizes.

        `resident` says which addresses are the device's. The call waits for its results only if some are not.
        """
        workspace, inputs = self._workspace(queue), len(sizes.inputs)
        places = list(addresses)
        for number, (address, is_resident) in enumerate(zip(addresses, resident)):
            if not is_resident or address % VECTOR_ALIGNMENT:
                places[number] = workspace.address(number, size := self._bytes(sizes, number))
                if number < inputs and size and is_resident:
                    queue.submit([Copy(places[number], address, size)])
                elif number < inputs:
                    queue.upload(places[number], address, size)

        def reallocate(output: int, sizes: Sizes) -> None:
            number = inputs + output
            addresses[number] = places[number] = allocate(output, sizes.outputs[output])
            if not resident[number]:
                places[number] = workspace.address(number, self._bytes(sizes, number))

        key = sizes.symbols, weights.serial, workspace.address("arena", sizes.arena_bytes), *places
        replays = workspace.replays.setdefault(self, {})
        if times is None and (replay := replays.get(key)):
            self.raise_if_failed(replay.run())
        else:
            recorder = Recorder(queue, self._launches, times)
            sizes = self._record(recorder, sizes, places, reallocate, weights, workspace)
            if recorder.stretches is not None:
                if len(replays) >= REMEMBERED_CALLS:
                    del replays[next(iter(replays))]
                replays[key] = _Replay(queue, recorder.stretches)
        for number in range(inputs, len(addresses)):
            if resident[number] and places[number] != addresses[number]:
                queue.submit([Copy(addresses[number], places[number], self._bytes(sizes, number))])
            elif not resident[number]:
                queue.download(addresses[number], places[number], self._bytes(sizes, number))
        return sizes

    def _record(
        self,
        recorder: Recorder,
        sizes: Sizes,
        places: list[int],
        reallocate: Callable[[int, Sizes], None],
        weights: GpuWeights,
        workspace: _Workspace,
    ) -> Sizes:
        kept, words = 0, cpu.ARGUMENTS + len(sizes.symbols) + len(places)
        while True:
            frame = (ctypes.c_int64 * words)(*[0] * cpu.ARGUMENTS, *sizes.symbols, *places)
            frame[cpu.STATUS] = recorder.status
            frame[cpu.WEIGHTS] = ctypes.addressof(weights.table)
            frame[cpu.ARENA] = workspace.address("arena", sizes.arena_bytes, kept)
            recorder.run(self._function, frame)
            if not recorder.status:
                return sizes
            sizes, kept = self.resume(sizes, recorder.status, frame, reallocate)
