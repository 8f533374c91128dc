"""Buffers in the NPU's memories, and views of the tiles in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.sdk.schedules import Code, build, expr, poly
from stepwell.targets.npu.dialect import element_of, memory_of
from stepwell.targets.npu.products import Span
from stepwell.targets.npu.runtime.memories import ALIGNMENT

L1, L2 = 1, 2


def view(code: Code, buffer: Any, offset: poly.Size, shape: Sequence[poly.Size], strides: Sequence[poly.Size]) -> Any:
    def text(sizes: Sequence[poly.Size]) -> list[str]:
        return [str(size) if isinstance(size, int) else "?" for size in sizes]

    layout = f"strided<[{', '.join(text(strides))}], offset: {text([offset])[0]}>"
    type = f"memref<{'x'.join([*text(shape), element_of(buffer)])}, {layout}, {memory_of(buffer)}>"
    static, dynamic = zip(*map(code.index.mixed, ([offset], shape, strides)))
    return build.value(
        "memref.reinterpret_cast",
        [buffer, *(value for values in dynamic for value in values)],
        type,
        **dict(zip(("static_offsets", "static_sizes", "static_strides"), static)),
        operandSegmentSizes=build.segments(1, *map(len, dynamic)),
    )


@dataclass(frozen=True)
class InDram:
    """An argument of the kernel, which lies in DRAM."""

    value: Any
    shape: poly.Shape

    def box(self, code: Code, box: Sequence[Span]) -> Any:
        offset = poly.linearize([span.start for span in box], self.shape)
        return view(code, self.value, offset, [span.length for span in box], poly.strides(self.shape))


@dataclass(frozen=True)
class Slots:
    """Room for some tiles in L1 or L2."""

    value: Any
    tile: Sequence[int]
    count: int

    @staticmethod
    def bytes(count: int, tile: Sequence[int], element: str) -> int:
        size = count * math.prod(tile) * expr.byte_width(element)
        return size + -size % ALIGNMENT

    @staticmethod
    def allocate(memory: int, count: int, tile: Sequence[int], element: str) -> "Slots":
        type = f"memref<{'x'.join(map(str, (count, *tile)))}x{element}, {memory}>"
        return Slots(build.value("npu.alloc", [], type), tile, count)

    def box(self, code: Code, box: Sequence[Span], slot: poly.Size = 0) -> Any:
        """A view of a box at the start of one slot. Slot numbers wrap around."""
        offset = slot % self.count * math.prod(self.tile)
        return view(code, self.value, offset, [span.length for span in box], poly.strides(self.tile))
