"""The chip's memories, and the buffers that commands name in them."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

ALIGNMENT = 64


class Fault(Exception):
    """An error in a command. The simulator adds which command it was."""


@dataclass(frozen=True)
class Buffer:
    memory: str
    start: int
    stop: int  # the address after its last byte
    array: Any  # a view of the memory

    def __str__(self) -> str:
        place = "" if self.memory == "DRAM" else f" at {self.start:#x}"
        return f"{self.array.dtype}{list(self.array.shape)} in {self.memory}{place}"

    def overlaps(self, other: "Buffer") -> bool:
        if self.memory != other.memory or max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        return bool(np.shares_memory(self.array, other.array))  # tiles of one matrix interleave


class _Block(NamedTuple):
    start: int
    data: Any


class Memory:
    """One of the chip's memories. L1 and L2 own their bytes, and DRAM maps the host's operands of each kernel."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self._size = name, size
        self._blocks: list[_Block] = []
        self.peak = 0

    def allocate(self, size: int) -> int:
        """Allocate bytes in the first gap that is large enough, and return their address."""
        start = 0
        for block in sorted(self._blocks, key=lambda block: block.start):
            if block.start >= start + size:
                break
            start = block.start + len(block.data) + -len(block.data) % ALIGNMENT
        self._require_room(size, start)
        self._blocks.append(_Block(start, np.full(size, 0xFF, np.uint8)))  # NaNs, so that a stale read shows
        return start

    def map(self, start: int, size: int, is_writable: bool) -> None:
        self._require_room(size, sum(len(block.data) for block in self._blocks))
        if size:
            data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
            data.flags.writeable = is_writable
            self._blocks.append(_Block(start, data))

    def _require_room(self, size: int, used: int) -> None:
        if used + size > self._size:
            raise Fault(f"overflows {self.name}: it needs {size} bytes, and {used} of {self._size} are in use")
        self.peak = max(self.peak, used + size)

    def free(self, start: int) -> None:
        self._blocks = [block for block in self._blocks if block.start != start]

    def clear(self) -> None:
        self._blocks = []

    def buffer(self, start: int, dtype: str, shape: list[int], strides: list[int]) -> Buffer:
        if min(*shape, *strides) < 0:
            raise Fault(f"has a buffer with sizes {shape} and strides {strides}")
        if 0 in shape:
            return Buffer(self.name, start, start, np.empty(shape, dtype))
        width = np.dtype(dtype).itemsize
        stop = start + width * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides)))
        for block in self._blocks:
            if block.start <= start and stop <= block.start + len(block.data):
                array = np.ndarray(shape, dtype, block.data, start - block.start, [width * step for step in strides])
                return Buffer(self.name, start, stop, array)
        raise Fault(f"overflows its buffer: {dtype}{shape} reaches outside what is allocated in {self.name}")
