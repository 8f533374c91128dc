"""Make a scatter write to other places, or to another tensor."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Tensor
from stepwell.ir.loops.function import Function, Node, Opaque, View, elementwise
from stepwell.ir.loops.poly import Size

SKIPPED = -1  # a position that a scatter does not write
# A moved scatter may compute a position for each element, which costs about as much as copying this many.
COST_OF_A_POSITION = 8


def is_worth_moving(function: Function, scatters: Sequence[Opaque], base: Tensor) -> bool:
    """Whether moving some scatters is less work than the passes over `base` that it saves."""
    updates = sum(poly.estimate(node.operands[2].tensor.count) for node in scatters)
    return COST_OF_A_POSITION * updates <= poly.estimate(base.count) or function.could_overwrite(base)


def row_width(scatter: Opaque, multiples: Sequence[Size]) -> Size:
    """The longest rows that a scatter writes whole, and whose length divides all of `multiples`."""
    base, where, _ = scatter.operands
    return poly.common_factor([base.shape[2] if where.shape[2] == 1 else 1, *multiples])


def move_scatter(scatter: Opaque, base: Tensor, width: Size, place: Callable[[Expr], Expr]) -> list[Node]:
    """The operations that apply a scatter's updates to `base`. The last of them gives the result.

    Both tensors are taken as rows of `width`. `place` maps the number of an old row to that of a new one, or `SKIPPED`.
    """
    (outer, length, inner), (_, where, updates) = scatter.operands[0].shape, scatter.operands
    shape, index = (outer, where.shape[1], inner // width), poly.counters(3)
    position = where.at([0 if size == 1 else counter for size, counter in zip(where.shape, index)])
    is_written = expr.compare("lt", position, expr.word(length), unsigned=True)
    row = expr.select(is_written, position, 0) * expr.word(shape[2])
    row += expr.word(index[0] * length * shape[2] + index[2])
    rows = elementwise(shape, expr.select(is_written, place(row), SKIPPED), scatter.location)
    count, lines = poly.product(shape), (1, base.count // width, width)
    operands = View(base, lines), View(rows.results[0], (1, count, 1)), View(updates.tensor, (1, count, width))
    return [rows, replace(scatter, operands=operands, results=(Tensor(base.type, lines),))]
