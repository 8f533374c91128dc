"""Vectors of every other element of memory, as in complex numbers and in rotations of neighbours.

A line of two elements would fill no vector. So it is unrolled, the next loop gets the lanes, and shuffles take the
pairs apart and put them together.
"""

from collections.abc import Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.nest import Store
from stepwell.ir.mlir.vectors import shuffle
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.vectorizer import Point, Vectorizer


def _is_whole(point: Point) -> bool:
    return point.lanes.live is None and point.lanes.width > 1


def load_alternate(code: Code, vectorizer: Vectorizer, load: Load, point: Point) -> None:
    """Load ahead what has a stride of 2 along the lanes, as two vectors that overlap so as to end with its last."""
    lanes = point.lanes
    if (
        _is_whole(point)
        and load.stride(lanes.loop) == 2
        and not load.padding
        and not load.args
        and expr.bit_width(load.type) >= 32
    ):
        first, last = (
            code.read(load.tensor, point.at(load.offset) + start, lanes.width) for start in (0, lanes.width - 1)
        )
        picks = [2 * lane + (2 * lane >= lanes.width) for lane in range(lanes.width)]
        vectorizer.remember(load, point, shuffle(first, last, picks, load.type))


def store_pairs(code: Code, vectorizer: Vectorizer, stores: Sequence[Store], points: Sequence[Point]) -> None:
    """Store as `Vectorizer.store` does, but two stores that fill alternate elements as whole vectors."""
    first, last, lanes = stores[0], stores[-1], points[0].lanes
    are_alternate = len(stores) == 2 and first.tensor is last.tensor and last.offset - first.offset == 1
    if not are_alternate or poly.coefficient(first.offset, lanes.loop) != 2 or not _is_whole(points[0]):
        vectorizer.store(stores, points)
        return
    picks = [number // 2 + lanes.width * (number % 2) for number in range(2 * lanes.width)]
    for point in points:
        even, odd = (vectorizer.vector(store.value, point) for store in stores)
        for start in (0, lanes.width):
            mixed = shuffle(even, odd, picks[start : start + lanes.width], first.tensor.type)
            code.write(first.tensor, point.at(first.offset) + start, mixed, lanes.width)
