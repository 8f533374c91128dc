"""A program's code, loaded onto a GPU."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from stepwell.errors import RunError
from stepwell.runtime import container
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.cpu.executable import link_host
from stepwell.runtime.cpu.linker import architecture
from stepwell.runtime.executable import Allocate, Sizes
from stepwell.runtime.gpu.abi import Interface
from stepwell.runtime.gpu.calls import DeviceFunction
from stepwell.runtime.gpu.device import Block, Device
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.runtime.gpu.memory import GpuMemory
from stepwell.runtime.gpu.recorder import LoadedKernel, runtime_function
from stepwell.runtime.gpu.weights import GpuWeights, SourceRecorder
from stepwell.runtime.gpu.workspace import Workspace


class GpuExecutable:
    """A program on a GPU. It copies its operands in and out, but for those that `taking` or `keeping` marks."""

    @staticmethod
    def open(need: str) -> Device:
        """The device that meets a target's requirement, or a `RunError` that says why there is none."""
        raise NotImplementedError

    @classmethod
    def missing(cls, requirements: Sequence[str]) -> list[str]:
        host, need = requirements
        try:
            cls.open(need)
        except RunError:
            return [need]
        return [host] * (host != architecture())

    @classmethod
    def best_of(cls, needs: Sequence[str]) -> str:
        """The last of some requirements that this machine meets, or else the first."""
        return next((need for need in reversed(needs) if not cls.missing([architecture(), need])), needs[0])

    def __init__(self, artifact: Artifact) -> None:
        host, need = artifact.requirements
        try:
            self.device = self.open(need)
        except RunError as error:
            raise RunError(f"this program needs a GPU with {need}, but {error}") from None
        if host != architecture():
            raise RunError(f"this program's host code is for {host}; compile it on this machine to run it here")
        pieces = [container.parse(np.frombuffer(code, np.uint8), "the program's code") for code in artifact.code]
        modules = [(bytes(blocks[1]), [Kernel(**data) for data in listed["kernels"]]) for listed, blocks in pieces]
        objects = [bytes(blocks[0]) for _, blocks in pieces if len(blocks[0])]
        library = link_host(artifact, objects, runtime_function, falls_back=True)
        with self.device.entered():
            functions = self.device.load([module for module in modules if module[1]])
        kernels = {k.name: LoadedKernel(k, functions[k.name]) for _, listed in modules for k in listed}
        interfaces = {name: Interface(**data) for listed, _ in pieces for name, data in listed["hosts"].items()}
        self._functions = {
            name: DeviceFunction(library, name, entry, interfaces[name], kernels)
            for name, entry in (("main", artifact.main), ("prepare", artifact.prepare))
            if entry
        }
        self._artifact, self.sizes = artifact, self._functions["main"].sizes
        self.overwrites, self.device_memory = artifact.main.overwrites, GpuMemory(self.device)
        self._resident: Sequence[bool] = [False] * len(interfaces["main"].element_bytes)
        self._is_on_callers_stream = False

    def taking(self, resident: Sequence[bool]) -> Self:
        """The same code, for calls in which the inputs and outputs that `resident` marks are a framework's tensors."""
        other = self.keeping(resident)
        other._is_on_callers_stream = any(resident)
        return other

    def keeping(self, resident: Sequence[bool]) -> Self:
        """The same code, for calls in which the inputs and outputs that `resident` marks lie in `device_memory`."""
        other = copy.copy(self)
        other._resident, other._is_on_callers_stream = resident, False
        return other

    def stream(self) -> int | None:
        """The stream on which the caller's own work on its tensors is queued, or None if there is none."""
        return None

    def run(
        self, sizes: Sizes, addresses: list[int], allocate: Allocate, weights: Any, threads: int, times: Any = None
    ) -> Sizes:
        with self.device.entered():
            queue = self.device.queue(self.stream() if self._is_on_callers_stream else None)
            return self._functions["main"].run(sizes, addresses, allocate, weights, queue, self._resident, times)

    def _upload(self, blocks: Sequence[Bytes]) -> list[Block]:
        held = self.device_memory.allocate(list(map(len, blocks)))
        for place, block in zip(held, blocks):
            self.device_memory.write(place, block)
            self.device.queue(None).finish()  # or Vulkan would keep a second copy of each until the next wait
        return held

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> GpuWeights:
        """Make the weights of `main`. Besides those, the device holds only what one launch of `prepare` reads."""
        numbers, entry = self._artifact.main.kept, self._artifact.prepare
        with self.device.entered():
            kept, queue = self._upload([weights[number] for number in numbers]), self.device.queue(None)
            made = self.device_memory.allocate(entry.output_bytes if entry else ())
            if entry:
                function, places = self._functions["prepare"], [block.address for block in made]
                recorder = SourceRecorder(queue, function.launches, weights, dict(zip(numbers, kept)))
                workspace = Workspace(queue)  # not the shared one, which would keep the arena
                function.record(recorder, function.sizes(()), places, lambda *_: None, recorder.table, workspace)
                queue.finish()
        return GpuWeights(self.device_memory, [*kept, *made])

    def restore(self, blocks: Sequence[Bytes]) -> GpuWeights:
        with self.device.entered():
            return GpuWeights(self.device_memory, self._upload(blocks))
