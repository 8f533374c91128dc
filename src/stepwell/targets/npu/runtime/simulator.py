"""Execute commands in order, check each, and count cycles.

The matrix and vector units hold up the next command until they are done. A transfer does not: it queues on one of
three DMA engines, and its bytes arrive only when it is awaited.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stepwell.sdk.runtime import RunError
from stepwell.targets.npu.runtime import abi, units
from stepwell.targets.npu.runtime.chip import Chip
from stepwell.targets.npu.runtime.memories import Buffer, Fault, Memory
from stepwell.targets.npu.runtime.timeline import FROM_DRAM, KERNELS, MATRIX, ON_CHIP, TO_DRAM, VECTOR, Event, Timeline

_DTYPES = tuple(abi.TYPES.values())


class _Transfer(NamedTuple):
    command: int
    tag: int
    source: Buffer
    destination: Buffer
    end: int

    def __str__(self) -> str:
        return f"command {self.command}, `npu.memcpy` with tag {self.tag} from {self.source} to {self.destination}"


class Simulator:
    def __init__(self, chip: Chip, keeps_events: bool = True) -> None:
        self.chip, self.timeline, self._keeps_events = chip, Timeline(chip), keeps_events
        sizes = (chip.dram_bytes, chip.l1_bytes, chip.l2_bytes)
        self._memories = [Memory(name, size) for name, size in zip(abi.MEMORIES, sizes)]
        self._transfers: list[_Transfer] = []  # that have not been awaited
        self._free_at = dict.fromkeys((FROM_DRAM, TO_DRAM, ON_CHIP), 0)
        self._kernel, self._count = "", 0

    @contextmanager
    def kernel(self, name: str, number: int) -> Iterator[None]:
        """Enclose the commands of one launch. No transfer may be pending at its end, when the host reads results."""
        self._kernel, self._count, timeline, start = name, 0, self.timeline, self.timeline.cycles
        yield
        if self._transfers:
            raise RunError(f"in the simulated NPU, {name} ends with no `npu.wait` for {self._transfers[0]}")
        for memory in self._memories:
            timeline.peak_bytes[memory.name] = memory.peak
            memory.clear()
        timeline.launches[number] += timeline.cycles - start
        self._note(KERNELS, name, start, timeline.cycles - start)

    def execute(self, command: str, words: Sequence[int]) -> int:
        """Run a command that is laid out as `abi` says."""
        self._count += 1
        rest = iter(words)
        try:
            if command == "map":
                return self._map(*words)
            buffers = [self._buffer(rest) for _ in range(abi.COMMANDS[command])]
            with np.errstate(all="ignore"):
                return int(getattr(self, f"_{command}")(*buffers, *rest) or 0)
        except Fault as fault:
            raise RunError(
                f"in the simulated NPU, command {self._count} of {self._kernel}, `npu.{command}`, {fault}"
            ) from None

    def _buffer(self, words: Iterator[int]) -> Buffer:
        memory, type, address, rank = itertools.islice(words, 4)
        shape, strides = (list(itertools.islice(words, rank)) for _ in range(2))
        return self._memories[memory].buffer(address, _DTYPES[type], shape, strides)

    def _note(self, track: str, name: str, start: int, cycles: int) -> None:
        if self._keeps_events:
            self.timeline.events.append(Event(track, name, start, cycles))

    def _use(self, read: Sequence[Buffer], written: Buffer) -> None:
        for transfer in self._transfers:
            for buffer in (*read, written):
                is_written = buffer is written
                if buffer.overlaps(transfer.destination) or (is_written and buffer.overlaps(transfer.source)):
                    raise Fault(f"{'writes' if is_written else 'reads'} {buffer} before the `npu.wait` for {transfer}")
        if not written.array.flags.writeable:
            raise Fault(f"writes {written}, which is an input")

    def _compute_on(self, *buffers: Buffer) -> None:
        """Check that a unit may compute on some buffers, of which it writes the last and reads the others."""
        for buffer in buffers:
            if buffer.memory != "L1":
                raise Fault(f"has {buffer}, and the units reach only L1")
        self._use(buffers[:-1], buffers[-1])

    def _work(self, track: str, name: str, cycles: int) -> None:
        self._note(track, name, self.timeline.cycles, cycles)
        self.timeline.cycles += cycles

    def _map(self, _memory: int, type: int, address: int, rank: int, *rest: int) -> int:
        size = math.prod(max(size, 0) for size in rest[:rank]) * np.dtype(_DTYPES[type]).itemsize
        self._memories[0].map(address, size, bool(rest[-1]))
        return 0

    def _alloc(self, memory: int, size: int) -> int:
        return self._memories[memory].allocate(size)

    def _free(self, buffer: Buffer) -> None:
        self._use([], buffer)
        self._memories[abi.MEMORIES.index(buffer.memory)].free(buffer.start)

    def _memcpy(self, source: Buffer, destination: Buffer, tag: int) -> None:
        _require_same(source.array.shape, destination.array.shape)
        self._use([source], destination)
        chip, name = self.chip, f"{source.memory} to {destination.memory}"
        engine = FROM_DRAM if source.memory == "DRAM" else TO_DRAM if destination.memory == "DRAM" else ON_CHIP
        rate, latency = (
            (chip.l2_bandwidth, chip.l2_latency) if engine == ON_CHIP else (chip.dram_bandwidth, chip.dram_latency)
        )
        start, cycles = max(self.timeline.cycles, self._free_at[engine]), math.ceil(source.array.nbytes / rate)
        self._free_at[engine] = start + cycles  # the latencies of transfers in a row overlap
        self._note(engine, name, start, cycles)
        self._transfers.append(_Transfer(self._count, tag, source, destination, start + cycles + latency))

    def _wait(self, tag: int) -> None:
        for transfer in self._transfers:
            if transfer.tag == tag:
                transfer.destination.array[...] = transfer.source.array
                self.timeline.cycles = max(self.timeline.cycles, transfer.end)
        self._transfers = [transfer for transfer in self._transfers if transfer.tag != tag]

    def _clear(self, total: Buffer) -> None:
        self._compute_on(total)
        total.array[...] = 0
        self._work(VECTOR, "clear", math.ceil(total.array.size / self.chip.vector_lanes))

    def _matmul(self, left: Buffer, right: Buffer, total: Buffer) -> None:
        self._compute_on(left, right, total)
        (batch, m, k), n = left.array.shape, right.array.shape[2]
        _require_same((batch, k, n), right.array.shape)
        _require_same((batch, m, n), total.array.shape)
        self.timeline.multiply_adds += total.array.size * k
        self._work(MATRIX, f"matmul {m}x{n}x{k}", units.matmul(self.chip, left.array, right.array, total.array))

    def _conv2d(self, image: Buffer, filters: Buffer, total: Buffer, *geometry: int) -> None:
        self._compute_on(image, filters, total)
        (images, *_, channels), (*_, count) = image.array.shape, total.array.shape
        _require_same((images, channels, count), (len(total.array), *filters.array.shape[2:]))
        self.timeline.multiply_adds += total.array.size * math.prod(filters.array.shape[:3])
        self._work(MATRIX, "conv2d", units.conv2d(self.chip, image.array, filters.array, total.array, geometry))

    def _convert(self, source: Buffer, result: Buffer) -> None:
        self._elementwise("convert", source, result)

    def _activation(self, source: Buffer, result: Buffer, kind: int) -> None:
        self._elementwise(abi.KINDS[kind], source, result)

    def _columnwise(self, source: Buffer, columns: Buffer, result: Buffer, kind: int) -> None:
        _require_same(source.array.shape[-1:], columns.array.shape)
        self._elementwise(abi.KINDS[kind], source, result, columns)

    def _elementwise(self, kind: str, source: Buffer, result: Buffer, *others: Buffer) -> None:
        self._compute_on(source, *others, result)
        _require_same(source.array.shape, result.array.shape)
        arrays = (buffer.array for buffer in (source, result, *others))
        self._work(VECTOR, kind, units.elementwise(self.chip, kind, *arrays))


def _require_same(a: Sequence[int], b: Sequence[int]) -> None:
    if a != b:
        raise Fault(f"has buffers whose sizes do not agree: {list(a)} and {list(b)}")
