"""Call a host function whose kernels run on a GPU."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.runtime.artifact import Entry
from stepwell.runtime.cpu import abi as cpu
from stepwell.runtime.cpu.executable import HostFunction
from stepwell.runtime.executable import Allocate, Sizes
from stepwell.runtime.gpu.abi import Interface
from stepwell.runtime.gpu.device import Copy, Queue
from stepwell.runtime.gpu.recorder import LoadedKernel, Recorder
from stepwell.runtime.gpu.weights import GpuWeights
from stepwell.runtime.gpu.workspace import Workspace, shared_workspace

VECTOR_ALIGNMENT = 16  # kernels read whole vectors


class DeviceFunction(HostFunction):
    def __init__(
        self, library: Any, name: str, entry: Entry, interface: Interface, kernels: dict[str, LoadedKernel]
    ) -> None:
        super().__init__(library, name, entry)
        self.launches = [kernels[kernel] for kernel in interface.kernels]
        self._element_bytes, self._inputs = interface.element_bytes, len(entry.input_ranks)
        # Operands are numbered together here: the inputs, and then the outputs.
        self._overwritten = {self._inputs + output: input for output, input in entry.overwrites}
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)
        self._workspaces: dict[Queue, Workspace] = {}

    def _bytes(self, sizes: Sizes, number: int) -> int:
        shape = sizes.inputs[number] if number < self._inputs else sizes.outputs[number - self._inputs]
        return math.prod(shape) * self._element_bytes[number]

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
        if (workspace := self._workspaces.get(queue)) is None:
            workspace = self._workspaces[queue] = shared_workspace(queue)
        copied = [n for n, address in enumerate(addresses) if not resident[n] or address % VECTOR_ALIGNMENT]
        places = self._copy_in(sizes, addresses, copied, resident, workspace)

        def reallocate(output: int, sizes: Sizes) -> None:
            number = self._inputs + output
            addresses[number] = places[number] = allocate(output, sizes.outputs[output])
            if number in copied:
                places[number] = workspace.address(number, self._bytes(sizes, number))

        key = sizes.symbols, weights.serial, workspace.address("arena", sizes.arena_bytes), *places
        replays = workspace.replays(self)
        if times is None and (replay := replays.find(key)):
            self.raise_if_failed(replay.run())
        else:
            recorder = Recorder(queue, self.launches, times)
            sizes = self.record(recorder, sizes, places, reallocate, weights.table, workspace)
            if times is None and recorder.stretches is not None:
                replays.note(key, recorder.stretches)
        for number in copied:
            if number >= self._inputs and not resident[number]:
                queue.download(addresses[number], places[number], self._bytes(sizes, number))
            elif number >= self._inputs and (size := self._bytes(sizes, number)):
                queue.submit([Copy(addresses[number], places[number], size)])
        return sizes

    def _copy_in(
        self, sizes: Sizes, addresses: list[int], copied: list[int], resident: Sequence[bool], workspace: Workspace
    ) -> list[int]:
        """Give the `copied` operands room in the workspace, fill it for the inputs, and return where all now lie."""
        places, queue = list(addresses), workspace.queue
        for number in copied:
            if (input := self._overwritten.get(number)) is not None and input in copied:
                places[number] = places[input]  # that copy is ours to write over
                continue
            places[number] = workspace.address(number, size := self._bytes(sizes, number))
            if number < self._inputs and not resident[number]:
                queue.upload(places[number], addresses[number], size)
            elif number < self._inputs and size:
                queue.submit([Copy(places[number], addresses[number], size)])
        return places

    def record(
        self,
        recorder: Recorder,
        sizes: Sizes,
        places: list[int],
        reallocate: Callable[[int, Sizes], None],
        weights: Any,
        workspace: Workspace,
    ) -> Sizes:
        """Run the host function to its end, and return the final sizes. `weights` is a C array of their addresses."""
        kept, words = 0, cpu.ARGUMENTS + len(sizes.symbols) + len(places)
        while True:
            frame = (ctypes.c_int64 * words)(*[0] * cpu.ARGUMENTS, *sizes.symbols, *places)
            frame[cpu.STATUS] = recorder.status
            frame[cpu.WEIGHTS] = ctypes.addressof(weights)
            frame[cpu.ARENA] = workspace.address("arena", sizes.arena_bytes, kept)
            recorder.run(self._function, frame)
            if not recorder.status:
                return sizes
            sizes, kept = self.resume(sizes, recorder.status, frame, reallocate)
