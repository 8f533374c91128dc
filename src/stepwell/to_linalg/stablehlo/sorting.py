"""Sorting by a comparator, and the largest few. Every sort is stable."""

from collections.abc import Callable, Sequence

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Index, bit_width, compare, is_float, select
from stepwell.ir.loops.function import SORT
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, as_index, scalar, with_item
from stepwell.to_linalg.ops.reductions import around
from stepwell.to_linalg.ops.scatter import scatter
from stepwell.to_linalg.stablehlo.lowering import Node, lowers
from stepwell.to_linalg.stablehlo.pointwise import total_order


def _as_key(value: Expr, unsigned: bool) -> Expr:
    """An i64 that sorts as an integer does."""
    if unsigned and value.type == "i64":
        return value ^ -(2**63)
    return dtypes.convert(value, f"u{bit_width(value.type)}" if unsigned else value.type, "i64")


def _keys(less: Expr, mirror: dict[Expr, Expr]) -> list[Expr] | None:
    """If a comparator is `key(a) < key(b)`, or that with ties left to another such, the keys as i64s.

    `mirror` maps each element of `a` to that of `b`.
    """
    if not isinstance(less, Apply):
        return None
    if less.name == "arith.ori":
        first, tie = less.args
        if not (isinstance(tie, Apply) and tie.name == "arith.andi" and (leading := _keys(first, mirror))):
            return None
        rest = _keys(tie.args[1], mirror)
        is_tie = len(leading) == 1 and tie.args[0] is compare("eq", first.args[0], first.args[1])
        return leading + rest if rest and is_tie else None
    relation, unsigned = expr.relation_of(less) if less.name in ("arith.cmpi", "arith.cmpf") else ("", False)
    if relation not in ("lt", "gt"):
        return None
    for (left, right), descends in ((less.args, relation == "gt"), (less.args[::-1], relation == "lt")):
        if expr.replace([left], mirror)[0] is right and set(mirror.values()).isdisjoint(expr.walk([left])):
            value = total_order(select(compare("eq", left, 0), 0, left)) if is_float(left.type) else left
            return [_as_key(value, unsigned) ^ -descends]
    return None


def _gathered(op: Node, x: Array, order: Array) -> Array:
    return op.map(order.shape, lambda index: x.at(with_item(index, 1, as_index(order.at(index)))), x.dtype)


def _order_by_counting(op: Node, shape: Shape, less: Callable[[Shape, Shape], Expr]) -> Array:
    """The sorted order under any comparator: an element's place is the number of those that go before it."""

    def goes_before(index: Shape, position: Shape) -> Expr:
        other = with_item(index, 1, position[0])
        is_earlier = compare("lt", Index(position[0]), Index(index[1]))
        return dtypes.convert(select(is_earlier, ~less(index, other), less(other, index)), "i1", "i64")

    positions = op.map(shape, lambda index: scalar(index[1], "i64"))
    return scatter(op, positions, op.reduce("sum", shape, [shape[1]], "i64", goes_before), positions, None)


@lowers("sort")
def sort(op: Node, *operands: Array, dimension: int = -1) -> list[Array]:
    shape = op.common(*(x.shape for x in operands))
    lines = [around(op.conform(x, shape), dimension) for x in operands]
    comparator = op.on_scalars(*(x.dtype for x in lines for _ in range(2)))
    pairs = [[Accumulator(2 * number + side, x.tensor.type) for side in range(2)] for number, x in enumerate(lines)]
    keys = _keys(comparator(*(item for pair in pairs for item in pair))[0], dict(map(tuple, pairs)))  # type: ignore[arg-type]
    if keys is None:
        order = _order_by_counting(op, lines[0].shape, lambda *at: comparator(*(x.at(i) for x in lines for i in at))[0])
        return [_gathered(op, x, order).reshape(shape) for x in lines]
    for key in reversed(keys):
        values = op.map(
            lines[0].shape, lambda i: expr.replace([key], {a: x.at(i) for (a, _), x in zip(pairs, lines)})[0]
        )
        (order,) = op.opaque(SORT, [values], [(values.shape, "i64")])
        lines = [_gathered(op, x, order) for x in lines]
    return [x.reshape(shape) for x in lines]


@lowers("top_k", "dynamic_top_k")
def top_k(op: Node, x: Array, k: Array | int, *, largest: bool = True) -> Sequence[Array]:
    """The largest `k` values along the last dimension, and their positions. Floats are in their total order."""
    count: Size = op.sizes(k)[0] if isinstance(k, Array) else k
    lines, shape = around(x, -1), (*x.shape[:-1], count)

    def key(index: Shape) -> Expr:
        value = total_order(lines.at(index)) if is_float(x.dtype) else lines.at(index)
        return _as_key(value, dtypes.is_unsigned(x.dtype)) ^ -largest

    (order,) = op.opaque(SORT, [op.map(lines.shape, key)], [(lines.shape, "i64")])
    first = op.map(with_item(lines.shape, 1, count), order.at)
    return [_gathered(op, lines, first).reshape(shape), op.rounded(first, op.results[1][1]).reshape(shape)]


@lowers("@ApproxTopK")
def approximate_top_k(op: Node, values: Array, positions: Array, *starts: Array, reduction_dim: int) -> list[Array]:
    """Lower an approximate `top_k` as an exact one, as XLA does on the CPU."""
    if (count := op.declared[0][reduction_dim]) is None:
        raise op.unsupported("has an open number of results")
    shape = with_item(values.shape, reduction_dim, count)
    return [op.map(shape, x.at, x.dtype) for x in sort(op, values, positions, dimension=reduction_dim)]
