"""Operators whose results' sizes depend on data."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, as_index, with_item, word
from stepwell.to_linalg.onnx.gathering import axis_of
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.slicing import part
from stepwell.to_linalg.ops import sorting
from stepwell.to_linalg.ops.data_dependent import Selection, runs, take
from stepwell.to_linalg.ops.reductions import around
from stepwell.to_linalg.ops.scatter import scatter


def _along(op: Node, x: Array, axis: int | None) -> tuple[Array, int]:
    """An input and the axis to work along. With no axis, an operator takes its input flat."""
    return (x.reshape([poly.product(x.shape)]), 0) if axis is None else (x, axis_of(op, x, axis))


def _slices(op: Op, x: Array, axis: int, where: Array) -> Array:
    """The slices at positions that are known to be in range."""
    shape = with_item(x.shape, axis, where.shape[0])
    return op.map(shape, lambda index: x.at(with_item(index, axis, as_index(where.at([index[axis]])))), x.dtype)


@lowers("NonZero")
def nonzero(op: Node, x: Array) -> Array:
    chosen = Selection(op, x)
    offsets = chosen.offsets(control.bind(op, chosen.count))
    return op.map(
        [x.rank, *offsets.shape], lambda i: control.pick(i[0], chosen.coordinates(offsets.at(i[1:])) or [word(0)])
    )


@lowers("Compress")
def compress(op: Node, x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.rank != 1:
        raise op.invalid(f"has a condition of rank {condition.rank}")
    x, axis = _along(op, x, axis)
    chosen = Selection(op, part(op, condition, 0, 0, poly.minimum(condition.shape[0], x.shape[axis])))
    return _slices(op, x, axis, chosen.offsets(control.bind(op, chosen.count)))


def _order(op: Op, keys: Array) -> Array:
    return sorting.sort(op.giving((keys.shape, keys.dtype), (keys.shape, "i64")), keys, 0, False)[1]


def _inverse(op: Op, order: Array, values: Array) -> Array:
    """Put each value at the position that a permutation gives for it."""
    line = values.reshape([1, *order.shape, 1])
    return scatter(op, line, order.reshape(line.shape), line, None, distinct=True).reshape(order.shape)


def _slice_order(op: Op, lines: Array) -> Array:
    """The stable lexicographic order of the slices along the middle: one sort for each element, from the last."""
    outer, count, inner = lines.shape

    def step(op: Op, left: Array, order: Array) -> list[Array]:
        column, width = left.at(()) - 1, word(poly.maximum(inner, 1))
        first, last = (as_index(apply(name, column, width)) for name in ("arith.divui", "arith.remui"))
        keys = op.map([count], lambda index: lines.at((first, as_index(order.at(index)), last)), lines.dtype)
        return [op.map((), lambda _: column), take(op, order, _order(op, keys))]

    if outer * inner == 1:
        return _order(op, lines.reshape([count]))
    start = [op.map((), lambda _: word(outer * inner)), op.map([count], lambda index: word(index[0]))]
    return control.loop(op, start, lambda op, left, order: [left], step)[1]


@lowers("Unique")
def unique(op: Node, x: Array, *, axis: int | None = None, sorted: int = 1) -> list[Array]:
    x, axis = _along(op, x, axis)
    lines = around(x, axis)
    order = _slice_order(op, lines)
    ranked = _slices(op, lines, 1, order)

    def differs(index: Shape, at: Shape) -> Expr:
        here, previous, dtype = (at[0], index[0], at[1]), (at[0], index[0] - 1, at[1]), dtypes.widened(x.dtype)
        return compare("ne", ranked.at(here, dtype), ranked.padded(previous, [1], dtype=dtype))

    changes = op.reduce("max", order.shape, lines.shape[::2], "i1", differs)
    first, run, lengths = runs(op, op.map(order.shape, lambda i: changes.at(i) | expr.before(i[0], 1)), None)
    first, run = take(op, order, first), _inverse(op, order, run)
    if not sorted:
        earliest = _order(op, first)
        places = _inverse(op, earliest, op.map(earliest.shape, lambda index: word(index[0])))
        first, run, lengths = take(op, first, earliest), take(op, places, run), take(op, lengths, earliest)
    return [_slices(op, x, axis, first), first, run, lengths]
