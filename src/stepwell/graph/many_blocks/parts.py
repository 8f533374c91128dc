"""What the passes of this folder share: cutting a length into parts, and deciding whether that pays."""

from collections.abc import Callable

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Tensor
from stepwell.ir.loops.function import Generic, Opaque
from stepwell.ir.loops.poly import Shape, Size

IDLE = 4  # work is cut only if this many times its threads would fit the device, since another launch costs time too
HUGE = 1 << 18  # a line of this many elements is likely to come alone, where the number of lines is open
OPEN_EXTENT = 512  # what an open number of a product's rows or columns, or an open depth, is planned for


def longest(size: Size) -> float:
    """The highest value that a size may have, which may be infinite."""
    return poly.interval(size)[1]


def planned_extent(size: Size) -> int:
    """The extent of a product to plan for. The GPU's schedules choose their tiles for the same one."""
    return size if isinstance(size, int) else int(min(max(poly.estimate(size), OPEN_EXTENT), longest(size)))


def planned_lines(lines: Size, length: Size) -> int:
    """The number of lines of some length to plan for."""
    is_huge = poly.at_most(HUGE, length)
    return max(1, int(poly.interval(lines)[0]) if is_huge else poly.estimate(lines))


def whole_parts(size: Size, stride: int) -> tuple[Size, Size]:
    """The number and the length of the whole parts that start `stride` apart. A shorter size is one part.

    Where the size is open, both are extrema. A kernel gets those as symbols, and is then planned for a typical value
    of each, and not for the quotient of a typical size, which is 0.
    """
    return poly.maximum(size // stride, 1), poly.minimum(size, stride)


def totals_of_parts(node: Opaque, shape: Shape, term: Callable[[Shape], Expr], stride: int) -> Generic | None:
    """The reduction, by an operation's `combiner`, of each whole part along the middle of three dimensions.

    It is None if that combiner's operands may not be regrouped.
    """
    (outer, size, inner), type = shape, node.results[0].type
    (parts, length), (line, part, lane, step) = whole_parts(size, stride), poly.counters(4)
    update = Apply(
        node.attributes["combiner"].value, type, (Accumulator(0, type), term((line, part * stride + step, lane))), ()
    )
    if (neutral := idioms.identity(update)) is None:
        return None
    sizes = (outer, parts, inner, length)
    totals = Generic(sizes, 3, (Tensor(type, sizes[:3]),), (update,), (neutral,), node.location)
    return totals.with_order([number for number, size in enumerate(sizes) if size != 1 or number == 3])
