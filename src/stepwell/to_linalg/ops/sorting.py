"""Sorting, selection by rank, and search. A NaN is larger than every number, and equal values keep their order."""

import math
from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, apply, compare, is_float, select
from stepwell.ir.loops.function import SORT
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, as_index, element, scalar, with_item
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.pointwise import common_dtype
from stepwell.to_linalg.ops.reductions import Reduction, around
from stepwell.to_linalg.ops.views import never_empty

_LARGEST = 2**63 - 1


def _key(value: Expr, dtype: str) -> Expr:
    """An i64 that sorts as the value does."""
    if not is_float(dtype):
        return value ^ -(2**63) if dtype == "u64" else dtypes.convert(value, dtype, "i64")
    wide = dtypes.convert(value, dtype, "f64")
    bits = apply("arith.bitcast", abs(wide), type="i64")
    return select(dtypes.is_nan(wide), _LARGEST, select(compare("lt", wide, 0), -bits, bits))


def _ranked(
    op: Op, x: Array, dim: int, descending: bool, count: Size, rank: Callable[[Shape], Size | Expr]
) -> tuple[Array, ...]:
    """`count` values along a dimension, and their positions, chosen by their ranks in the sorted order."""
    x = around(x, dim)
    keys = op.map(x.shape, lambda index: _key(x.at(index), x.dtype) ^ -descending)
    (order,) = op.opaque(SORT, [keys], [(x.shape, "i64")])
    where = op.map(with_item(x.shape, 1, count), lambda index: order.at(with_item(index, 1, rank(index))))
    values = op.map(where.shape, lambda index: x.at(with_item(index, 1, as_index(where.at(index)))), x.dtype)
    return tuple(op.finish(array, number) for number, array in enumerate((values, where)[: len(op.results)]))


@lowers("sort")
def sort(op: Op, x: Array, dim: int, descending: bool) -> tuple[Array, ...]:
    return _ranked(op, x, dim, descending, around(x, dim).shape[1], lambda index: index[1])


lowers("sort.stable")(lambda op, x, stable, dim, descending: sort(op, x, dim, descending))


@lowers("topk")
def top_k(op: Op, x: Array, count: Size, dim: int, largest: bool, is_sorted: bool) -> tuple[Array, ...]:
    return _ranked(op, x, dim, largest, count, lambda index: index[1])


@lowers("kthvalue")
def kth_value(op: Op, x: Array, k: Size, dim: int, keepdim: bool) -> tuple[Array, ...]:
    return _ranked(op, x, dim, False, 1, lambda index: k - 1)


def _median(skips_nan: bool) -> Callable[..., tuple[Array, ...]]:
    def lower(op: Op, x: Array, dim: int | None = None, keepdim: bool = False) -> tuple[Array, ...]:
        of_nothing = dtypes.convert(scalar(math.nan, "f32"), "f32", x.dtype)
        x = never_empty(op, x.reshape([1, x.tensor.count, 1]), 1, of_nothing) if dim is None else around(x, dim)
        reduction, length = Reduction.of(op, x, 1), scalar(x.shape[1], "i64")
        reduction.require_elements()
        numbers = reduction.apply(
            "sum", "i64", lambda i: dtypes.convert(~dtypes.is_nan(x.at(i, op.compute)), "i1", "i64")
        )

        def rank(index: Shape) -> Expr:
            count = element(numbers, index, "i64")
            middle = apply("arith.shrui", select(compare("eq", count, 0), 0, count - 1), count.like(1))
            return as_index(middle if skips_nan else select(compare("lt", count, length), count, middle))

        return _ranked(op, x, 1, False, 1, rank)

    return lower


lowers("median", "median.dim")(_median(skips_nan=False))
lowers("nanmedian", "nanmedian.dim")(_median(skips_nan=True))


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    op: Op, bounds: Array, values: Operand, int32: bool, right: bool, side: str | None, sorter: Any
) -> Array:
    """A binary search, with one step for each bit of the length."""
    dtype, length = dtypes.widened(common_dtype(bounds, values)), bounds.shape[-1]
    op.require(expr.before(length, 2**32))
    bounds = never_empty(op, bounds, bounds.rank - 1)

    def position(index: Shape) -> Expr:
        value, below = element(values, index, dtype), expr.const(0, "index")
        for bit in reversed(range(int(min(poly.interval(length)[1], 2**32 - 1)).bit_length())):
            further = below + (1 << bit)
            fits = compare("le", further, Index(length))
            bound = bounds.at((*index[: bounds.rank - 1], select(fits, further - 1, 0)), dtype)
            stops = compare("gt" if right or side == "right" else "ge", bound, value, dtypes.is_unsigned(dtype))
            below = select(fits & ~stops, further, below)
        return apply("arith.index_cast", below, type=op.dtype)

    return op.result(position)


@lowers("bucketize.Tensor", "bucketize.Scalar")
def bucketize(op: Op, values: Operand, bounds: Array, int32: bool, right: bool) -> Array:
    return search_sorted(op, bounds, values, int32, right, None, None)
