"""Load and store whole vectors, and shuffle them, where the lanes run backward or over every other element.

Complex numbers and rotations of neighbours have such strides, once `Lines` has unrolled their lines of two elements.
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


def load_shuffled(code: Code, vectorizer: Vectorizer, load: Load, point: Point) -> None:
    """Load ahead what has a short stride along the lanes, as two vectors from the lowest element to the highest."""
    stride, width = load.stride(point.lanes.loop), point.lanes.width
    is_plain = not load.padding and not load.args and expr.bit_width(load.type) >= 32
    if not isinstance(stride, int) or stride not in (2, -1, -2) or not is_plain or not _is_whole(point):
        return
    lowest, overlap = min(0, stride * (width - 1)), 2 * width - 1 - abs(stride) * (width - 1)
    low, high = (
        code.read(load.tensor, point.at(load.offset) + lowest + start, width) for start in (0, width - overlap)
    )
    places = (stride * lane - lowest for lane in range(width))
    vectorizer.remember(load, point, shuffle(low, high, [at + overlap * (at >= width) for at in places], load.type))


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
