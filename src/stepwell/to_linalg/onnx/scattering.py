"""Operators that write at positions given by data. Repeated positions are written in order."""

from collections.abc import Callable

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, with_item, word
from stepwell.to_linalg.onnx.arguments import most, wrapped
from stepwell.to_linalg.onnx.gathering import axis_of, check_elements, row_numbers
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.ops import scatter
from stepwell.to_linalg.ops.reductions import around

_KINDS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min", "mean": "mean"}


def _kind(op: Node, x: Array, updates: Array, shape: Shape, reduction: str = "none") -> str | None:
    """Check the updates, which must have a given shape, and say how they are combined."""
    if updates.rank != len(shape) or updates.dtype != x.dtype:
        raise op.invalid(f"needs updates of its data's type and of shape {list(shape)}, not {list(updates.shape)}")
    for sizes in zip(updates.shape, shape):
        op.same_size(sizes)
    if reduction not in _KINDS:
        raise op.invalid(f"has the reduction {reduction!r}")
    return _KINDS[reduction]


def _scatter(op: Node, x: Array, axis: int, indices: Array, updates: Array, kind: str | None) -> Array:
    if kind == "mean":
        return _mean(op, x, axis, indices, updates)
    how = f"a{kind}" if kind in ("max", "min") else kind
    return scatter.scatter_reduce(op.giving((x.shape, x.dtype)), x, axis, indices, updates, how)


def _mean(op: Node, x: Array, axis: int, indices: Array, updates: Array) -> Array:
    """The mean of each element and its updates.

    Integers round down, and are summed by halves, which cannot overflow.
    """
    wide, unsigned = "f64" if expr.is_float(x.dtype) else "i64", x.dtype == "u64"

    def total(term: Callable[[Expr], Expr]) -> Array:
        base, terms = (op.map(y.shape, lambda index: term(y.at(index, wide))) for y in (x, updates))
        return _scatter(op, base, axis, indices, terms, "sum")

    counts = total(lambda value: value.like(1))
    if wide == "f64":
        sums = total(lambda value: value)
        return op.giving((x.shape, x.dtype)).result(lambda index: sums.at(index) / counts.at(index))
    highs = total(lambda value: apply("arith.shrui" if unsigned else "arith.shrsi", value, word(32)))
    lows = total(lambda value: value & (2**32 - 1))

    def mean(index: Shape) -> Expr:
        count = most(counts.at(index), 1)
        high = apply("arith.floordivsi", highs.at(index), count)
        low = apply("arith.divui", (highs.at(index) - high * count) * 2**32 + lows.at(index), count)
        return dtypes.convert(high * 2**32 + low, "i64", x.dtype)

    return op.map(x.shape, mean, x.dtype)


@lowers("Scatter", "ScatterElements")
def scatter_elements(
    op: Node, x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    axis = axis_of(op, x, axis)
    check_elements(op, x, indices, axis)
    kind = _kind(op, x, updates, indices.shape, reduction)
    where = op.map(indices.shape, lambda index: wrapped(indices.at(index, "i64"), x.shape[axis]))
    return _scatter(op, x, axis, where, updates, kind)


@lowers("ScatterND")
def scatter_nd(op: Node, x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    rows, depth = row_numbers(op, indices, x.shape), poly.estimate(indices.shape[-1])
    kind = _kind(op, x, updates, rows.shape + x.shape[depth:], reduction)
    count, inner = poly.product(rows.shape), poly.product(x.shape[depth:])
    base, where = x.reshape([1, poly.product(x.shape[:depth]), inner]), rows.reshape([1, count, 1])
    updates = updates.reshape([1, count, inner])
    if count == 0 or 0 in x.shape:
        return x
    if kind == "mean" or (kind and x.dtype in ("f16", "bf16")):  # these are worked out in another type
        spread = op.map(updates.shape, lambda index: where.at((0, index[1], 0)))
        return _scatter(op, base, 1, spread, updates, kind).reshape(x.shape)
    return scatter.scatter(op, base, where, updates, kind).reshape(x.shape)


@lowers("TensorScatter")
def tensor_scatter(
    op: Node, cache: Array, updates: Array, starts: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    axis = axis_of(op, cache, axis)
    if axis == 0 or mode not in ("linear", "circular") or updates.rank != cache.rank or (starts and starts.rank != 1):
        raise op.invalid(f"cannot take axis {axis}, the mode {mode!r} and these ranks")
    size, count = cache.shape[axis], updates.shape[axis]
    _kind(op, cache, updates, with_item(cache.shape, axis, count))
    op.require(expr.before(count, size + 1))
    if starts:
        op.same_size([starts.shape[0], cache.shape[0]])
    if starts and mode == "linear":
        op.check(
            starts.shape,
            lambda index: compare("le", starts.at(index, "i64"), word(size - count), unsigned=True),
            "IndexError",
            "the updates do not fit in the cache",
        )

    def row(index: Shape) -> Expr:
        start = starts.at(index[:1], "i64") if starts else word(0)
        if mode == "linear":
            return start + word(index[-1])
        period = word(poly.maximum(size, 1))
        return apply("arith.remui", apply("arith.remsi", start, period) + period + word(index[-1]), period)

    where = op.map((*cache.shape[:axis], count), row)
    return scatter.scatter(op, around(cache, axis), around(where, axis), around(updates, axis), None).reshape(
        cache.shape
    )
