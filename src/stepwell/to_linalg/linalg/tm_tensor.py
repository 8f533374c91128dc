"""What torch-mlir leaves beside linalg: attention, running totals, sorting and scatter."""

import math

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, apply, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, scalar, with_item
from stepwell.to_linalg.linalg.lowering import Item, Node, lowers
from stepwell.to_linalg.linalg.tensors import fitted, written
from stepwell.to_linalg.ops import sorting
from stepwell.to_linalg.ops.normalization import softmax_parts
from stepwell.to_linalg.ops.reductions import around

_FLOAT_ORDERS = {2: True, 3: True, 4: False, 5: False, 9: True, 10: True, 11: False, 12: False}  # is it descending?
_SIGNED_ORDERS = {2: False, 3: False, 4: True, 5: True}


def _body(node: Node, *types: str) -> tuple[Item, list[Expr]]:
    """Convert an operation's region on placeholders. Return its result, and the placeholders."""
    arguments: list[Expr] = [Accumulator(number, dtype) for number, dtype in enumerate(types)]
    return node.over(()).run(node.block(), *arguments)[0], arguments


def _combiner(node: Node, dtype: str, may_replace: bool = False) -> str:
    value, arguments = _body(node, dtype, dtype)
    if may_replace and value is arguments[0]:
        return ""
    if not isinstance(value, Apply) or set(value.args) != set(arguments) or idioms.identity(value) is None:
        raise node.unsupported("combines values by something else than a sum, a product or an extremum")
    return value.name


@lowers("tm_tensor.attention")
def attention(node: Node, query: Array, key: Array, value: Array, *rest: Array) -> Array:
    batch, dtype = query.shape[:-2], dtypes.widened(query.dtype)
    (rows, depth), (columns, width) = query.shape[-2:], value.shape[-2:]
    key, value = fitted(node, key, (*batch, columns, depth)), fitted(node, value, (*batch, columns, width))
    masks = [fitted(node, mask, (*batch, rows, columns)) for mask in rest[:-1]]
    marks, op = node.source.attributes, node.giving(((*batch, rows, width), query.dtype))
    scale = scalar(marks["scale"].value, dtype) if "scale" in marks else apply("math.rsqrt", scalar(depth, dtype))
    is_causal = "is_causal" in marks and getattr(marks["is_causal"], "value", True)
    dots = op.reduce(
        "sum",
        (*batch, rows, columns),
        [depth],
        dtype,
        lambda i, k: query.at((*i[:-1], *k), dtype) * key.at((*i[:-2], i[-1], *k), dtype),
    )

    def score(index: Shape) -> Expr:
        total = dots.at(index) * scale
        for mask in masks:
            total = select(mask.at(index), total, -math.inf) if mask.dtype == "i1" else total + mask.at(index, dtype)
        return select(expr.before(*index[-2:]), -math.inf, total) if is_causal else total

    weights = softmax_parts(op, op.map(dots.shape, score), -1, zero_if_masked=True)[0]
    return op.finish(
        op.reduce(
            "sum",
            op.shape,
            [columns],
            dtype,
            lambda i, k: weights.at((*i[:-1], *k)) * value.at((*i[:-2], *k, i[-1]), dtype),
        )
    )


@lowers("tm_tensor.scan")
def scan(node: Node, x: Array, destination: Array, start: Array) -> list[Array]:
    if not node.attribute("inclusive").value:
        raise node.unsupported("is not inclusive, which is not supported")
    lines = around(x, node.attribute("dimension").value)
    (totals,) = node.opaque(SCAN, [lines], [(lines.shape, x.dtype)], combiner=_combiner(node, x.dtype))
    last = node.map(lines.shape[::2], lambda i: totals.padded((i[0], lines.shape[1] - 1, i[1]), [1]))
    kept = [size for dim, size in enumerate(x.shape) if dim != node.attribute("dimension").value]
    return [totals.reshape(x.shape), last.reshape(kept)]


@lowers("tm_tensor.sort")
def sort(node: Node, *operands: Array) -> list[Array]:
    """Lower a sort by the first operand. It is stable and puts NaNs after every number, as in PyTorch."""
    test, arguments = _body(node, *(x.dtype for x in operands for _ in range(2)))
    keys, dim, descends = operands[0], node.attribute("dimension").value, None
    if isinstance(test, Apply) and test.name in ("arith.cmpf", "arith.cmpi") and list(test.args) == arguments[:2]:
        orders = _FLOAT_ORDERS if test.name == "arith.cmpf" else _SIGNED_ORDERS
        descends = orders.get(int(dict(test.attributes)["predicate"].split()[0]))
    if descends is None:
        raise node.unsupported("compares more than the order of its first operand")
    order = around(
        sorting.sort(node.giving((keys.shape, keys.dtype), (keys.shape, "i64")), keys, dim, descends)[1], dim
    )

    def gathered(x: Array) -> Array:
        return node.map(
            order.shape, lambda i: x.at(with_item(i, 1, apply("arith.index_cast", order.at(i), type="index")))
        )

    return [gathered(around(fitted(node, x, keys.shape), dim)).reshape(keys.shape) for x in operands]


@lowers("tm_tensor.scatter")
def scatter(node: Node, updates: Array, indices: Array, x: Array) -> Array:
    """Each update is a slice of the last dimensions, at the position that its row of `indices` gives."""
    inner, counters = node.over(updates.shape), poly.counters(updates.rank)
    node.same(updates.shape[0], indices.shape[0])
    index = [scalar(i, "i64") for i in ((0,) * x.rank + counters[1:])[-x.rank :]]
    for column, dim in enumerate(node.attribute("dimension_map")):
        start = inner.read(indices, (counters[0], column))
        index[dim] += dtypes.convert(start, start.type, "i64")
    return written(inner, x, index, updates.at(counters), _combiner(node, x.dtype, may_replace=True))
