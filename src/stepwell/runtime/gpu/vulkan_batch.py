"""Turn commands into what wgpu encodes. Its calls are slow, so a launch costs only three of them."""

import itertools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from stepwell.runtime.gpu import shaders
from stepwell.runtime.gpu.device import Command, Copy, Dispatch

if TYPE_CHECKING:
    from stepwell.runtime.gpu.vulkan import VulkanDevice

Place: TypeAlias = tuple[Any, int]  # a buffer, and an offset in it
Range: TypeAlias = tuple[Any, int, int]  # a buffer, an offset and a size


def whole_words(size: int) -> int:
    return size + -size % 4


class _Transfer(NamedTuple):
    source: Place
    destination: Place
    size: int


class _Run(NamedTuple):
    pipeline: Any
    ranges: tuple[Range, ...]  # one for each of its buffers for operands
    is_lasting: bool  # whether all of them outlast this batch
    parameters: int  # their offset among the batch's
    blocks: int


class Batch:
    """Commands that are submitted together when this is called. What a limit refuses is refused before any runs."""

    def __init__(self, device: "VulkanDevice", commands: Sequence[Command]) -> None:
        self._device, self._parameters = device, bytearray()
        self._steps: list[_Transfer | _Run] = []
        for command in commands:
            self._copy(command) if isinstance(command, Copy) else self._dispatch(command)
        self._uniform = device.uniform(len(self._parameters) + 4 * shaders.PARAMETER_WORDS)
        self._groups = [device.bind_group(s.ranges, s.is_lasting) for s in self._steps if isinstance(s, _Run)]

    def __call__(self) -> None:
        if not self._steps:
            return
        encoder, groups = self._device.encoder(), iter(self._groups)
        steps: Any
        for kind, steps in itertools.groupby(self._steps, type):
            if kind is _Transfer:
                for source, destination, size in steps:
                    encoder.copy_buffer_to_buffer(*source, *destination, whole_words(size))
                continue
            compute = encoder.begin_compute_pass()  # in which wgpu orders each dispatch after those before it
            for run, group in zip(steps, groups):
                compute.set_pipeline(run.pipeline)
                compute.set_bind_group(0, group, [run.parameters])
                compute.dispatch_workgroups(run.blocks)
            compute.end()
        self._device.run(encoder, self._uniform, self._parameters)

    def _copy(self, copy: Copy) -> None:
        """Add a copy. One within a single buffer goes through a spare buffer, since wgpu cannot do it directly."""
        places = [self._device.place(copy.source), self._device.place(copy.destination)]
        if places[0][0] is places[1][0]:
            places.insert(1, (self._device.buffer(copy.size), 0))
        self._steps += (_Transfer(*pair, copy.size) for pair in itertools.pairwise(places))

    def _dispatch(self, command: Dispatch) -> None:
        device, kernel, sizes = self._device, command.kernel, command.operand_bytes
        symbols, addresses = command.words[: kernel.symbols], command.words[kernel.symbols :]
        places = [device.place(address) if size else (device.status, 0) for address, size in zip(addresses, sizes)]
        bindings = [min(binding, device.operand_buffers - 1) for binding in kernel.bindings]
        spans = {binding: (*place, size) for binding, place, size in zip(bindings, places, sizes)}
        after = []
        if not (is_lasting := len(spans) == len(bindings)):
            sharing = [number for number, binding in enumerate(bindings) if binding == len(spans) - 1]
            starts = list(itertools.accumulate((whole_words(sizes[number]) for number in sharing), initial=0))
            common = device.buffer(starts[-1])
            spans[len(spans) - 1] = common, 0, starts[-1]
            for number, start in zip(sharing, starts):
                if sizes[number]:  # an output too, since a write in place leaves most of it as it was
                    self._steps.append(_Transfer(places[number], (common, start), sizes[number]))
                if sizes[number] and number >= len(sizes) - kernel.outputs:
                    after.append(_Transfer((common, start), places[number], sizes[number]))
                places[number] = common, start

        ranges = tuple(self._range(*spans[binding], kernel.name) for binding in range(len(spans)))
        firsts = [(offset - ranges[binding][1]) // 4 for binding, (_, offset) in zip(bindings, places)]
        form = f"<{shaders.OPERANDS + len(firsts)}I{len(symbols)}q"
        most_blocks = device.limits["max-compute-workgroups-per-dimension"]
        for first in range(0, command.blocks, most_blocks):
            blocks, start = min(most_blocks, command.blocks - first), len(self._parameters)
            self._steps.append(_Run(command.function, ranges, is_lasting, start, blocks))
            self._parameters += struct.pack(form, first, 2, *firsts, *symbols)  # in the order that `shaders` gives
            self._parameters += bytes(-len(self._parameters) % device.limits["min-uniform-buffer-offset-alignment"])
        self._steps += after

    def _range(self, buffer: Any, start: int, size: int, kernel: str) -> Range:
        """What to bind for an operand: all of its buffer if the device allows, so that other sizes bind the same."""
        limits, end = self._device.limits, whole_words(start + size)
        if buffer.size <= limits["max-storage-buffer-binding-size"]:
            return buffer, 0, buffer.size
        start -= start % limits["min-storage-buffer-offset-alignment"]
        self._device.within(
            "max-storage-buffer-binding-size", end - start, f"an operand of {kernel} has too many bytes"
        )
        return buffer, start, end - start
