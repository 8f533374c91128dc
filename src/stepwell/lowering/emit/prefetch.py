"""Fetch ahead, while a register tile computes, what the hardware's prefetchers would not foresee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load, Tensor
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape, Size
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.vectorizer import Point

MOST_PER_BODY = 4
PAGE_BYTES = 4096  # the hardware's prefetchers stop at the end of each


class Prefetch(NamedTuple):
    tensor: Tensor
    offset: Size
    level: int  # of cache


@dataclass(frozen=True)
class Steps:
    """The iterations of a reduction that one loop body covers."""

    sizes: Shape  # of the reduction loops
    merged: Shape  # of the same loops as they are emitted
    first: Shape  # the position of the first step, in the merged loops
    count: int

    def unmerged(self, position: Shape) -> list[Size]:
        """Counters that give the same offset: a merged loop's goes to the innermost of the loops in it."""
        counters: list[Size] = []
        remaining = list(zip(self.merged, position))
        covered: Size = 1
        for size in self.sizes:
            covered *= size
            is_innermost = bool(remaining) and covered == remaining[0][0]
            counters.append(remaining.pop(0)[1] if is_innermost else 0)
            covered = 1 if is_innermost else covered
        return counters


def prefetch_epilogue(code: Code, line_bytes: int, nest: Nest, points: Sequence[Point]) -> None:
    """Fetch a tile's outputs and the operands of its epilogue, which are short pieces of rows that lie far apart."""
    column = poly.loop(nest.parallel - 1)
    accesses = [(store.tensor, store.offset) for store in nest.stores]
    accesses += [
        (load.tensor, load.offset)
        for load in expr.loads(nest.values)
        if len(load.loops) > 1 and load.stride(column) == 1 and not load.args
    ]
    for tensor, offset in accesses:
        line = line_bytes // expr.byte_width(tensor.type)
        for point in points:
            if poly.estimate(point.lanes.start - points[0].lanes.start) % line == 0:
                code.prefetch(tensor, poly.recombined(point.at(offset)), level=1)


def panel_prefetches(
    code: Code, line_bytes: int, source: Load, ahead: Point, steps: Steps, tile: Size, tiles: int
) -> list[Prefetch]:
    """What brings a later panel of weights from memory to L2, with each of a block's row tiles fetching a part."""
    column, width = ahead.lanes.loop, ahead.lanes.width
    line, count, first = line_bytes // expr.byte_width(source.type), steps.count, steps.first
    share = math.ceil(width / tiles)
    part = code.name(poly.minimum(tile, math.ceil(width / share) - 1))

    def at(position: Shape, lane: Size = 0) -> Size:
        counters = {poly.loop(column.number + 1 + n): value for n, value in enumerate(steps.unmerged(position))}
        return Point(ahead.counters | counters, ahead.lanes).at(source.offset, ahead.lanes.start + lane)

    if idioms.panel_of(source, column):  # the innermost loop reads one run of memory
        start = at((*first[:-1], 0)) + (part * steps.merged[-1] + first[-1]) * share
        offsets = [start + offset for offset in range(0, share * count, line)]
    elif source.stride(column) == 1:  # each step would touch another page, which costs more than it gains
        offsets = []
    else:  # each column is one run of memory, and the bodies that cover a line of it take turns among the columns
        turns = 1 << max(1, line // count).bit_length() - 1
        run, turn = poly.divide(poly.linearize(first, steps.merged) // count, turns)
        lanes = (part * share + lane + turn for lane in range(0, min(share, MOST_PER_BODY * turns), turns))
        offsets = [at((0,) * len(first), lane) + run * turns * count for lane in lanes]
    return [Prefetch(source.tensor, offset, level=2) for offset in offsets]


def stream_prefetches(code: Code, line_bytes: int, source: Load, here: Point, steps: Steps) -> list[Prefetch]:
    """What keeps a run of packed weights coming, a page ahead of the steps that read it."""
    distance = PAGE_BYTES // expr.byte_width(source.type)
    own = panel_prefetches(code, line_bytes, source, here, steps, 0, 1)
    return [prefetch._replace(offset=prefetch.offset + distance) for prefetch in own]
