"""Softmax and the normalization layers."""

import math
from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array, Op, element
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.reductions import Reduction


def _peak(reduction: Reduction, x: Array, dtype: str) -> Array:
    return reduction.apply("max", dtype, lambda index: x.at(index, dtype))


def softmax_parts(op: Op, x: Array, dim: int, zero_if_masked: bool) -> tuple[Array, Array, Array]:
    """The softmax along a dimension, the maximum that was subtracted first, and the factor that scaled it last."""
    reduction, dtype = Reduction.of(op, x, dim), op.compute
    peak = _peak(reduction, x, dtype)
    if zero_if_masked:
        peak = reduction.then(peak, lambda value: select(compare("eq", value, -math.inf), 0, value))
    powers = op.map(x.shape, lambda index: apply("math.exp", x.at(index, dtype) - element(peak, index, dtype)))
    total = reduction.apply("sum", dtype, powers.at)
    scale = reduction.then(total, lambda value: 1 / select(compare("eq", value, 0), 1, value))
    return op.map(x.shape, lambda index: powers.at(index) * element(scale, index, dtype)), peak, scale


@lowers("_softmax")
def softmax(op: Op, x: Array, dim: int, half_to_float: bool) -> Array:
    return op.finish(softmax_parts(op, x, dim, zero_if_masked=False)[0])


@lowers("_safe_softmax")
def safe_softmax(op: Op, x: Array, dim: int, dtype: int | None) -> Array:
    """Attention's softmax: a row of nothing but minus infinity gives zeros."""
    return op.finish(softmax_parts(op, x, dim, zero_if_masked=True)[0])


@lowers("_log_softmax")
def log_softmax(op: Op, x: Array, dim: int, half_to_float: bool) -> Array:
    reduction, dtype = Reduction.of(op, x, dim), op.compute
    peak = _peak(reduction, x, dtype)

    def shifted(index: Shape) -> Expr:
        return x.at(index, dtype) - element(peak, index, dtype)

    total = reduction.apply("sum", dtype, lambda index: apply("math.exp", shifted(index)))
    logarithm = reduction.then(total, lambda value: apply("math.log", value))
    return op.result(lambda index: shifted(index) - element(logarithm, index, dtype))


def normalize(
    op: Op, x: Array, dims: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, ...]:
    """Subtract the mean over `dims` and divide by the deviation. Also returns the mean and the reciprocal deviation."""
    reduction, dtype = Reduction(op, x.shape, tuple(dims)), op.compute
    mean, squares = reduction.moments(x, dtype)
    scale = reduction.then(squares, lambda total: apply("math.rsqrt", total / reduction.count(dtype) + eps))

    def value(index: Shape) -> Expr:
        result = (x.at(index, dtype) - element(mean, index, dtype)) * element(scale, index, dtype)
        result = result * element(weight, index, dtype) if weight else result
        return result + element(bias, index, dtype) if bias else result

    return tuple(op.finish(array, number) for number, array in enumerate((op.map(x.shape, value), mean, scale)))


@lowers("native_layer_norm")
def layer_norm(
    op: Op, x: Array, shape: Shape, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, ...]:
    return normalize(op, x, range(x.rank - len(shape), x.rank), weight, bias, eps)


@lowers("native_group_norm")
def group_norm(op: Op, x: Array, weight: Array | None, bias: Array | None, *sizes: Any) -> tuple[Array, ...]:
    *_, groups, eps = sizes
    channels: list[Size] = [groups, x.shape[1] // groups]
    weight, bias = (part and part.reshape(channels + [1] * (x.rank - 2)) for part in (weight, bias))
    grouped = x.reshape([x.shape[0], *channels, *x.shape[2:]])
    return normalize(op, grouped, range(2, grouped.rank), weight, bias, eps)


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    op: Op,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    """Batch norm for inference, as one scale and one shift for each channel, which depend on weights alone.

    On a GPU it also returns the mean and the reciprocal deviation. On the CPU those results are empty.
    """
    dtype = op.compute

    def reciprocal_deviation(channel: Shape) -> Expr:
        return apply("math.rsqrt", variance.at(channel, dtype) + eps)

    scale = op.map(mean.shape, lambda c: reciprocal_deviation(c) * element(weight or 1, c, dtype))
    shift = op.map(mean.shape, lambda c: element(bias or 0, c, dtype) - mean.at(c, dtype) * scale.at(c))
    result = op.result(lambda index: x.at(index, dtype) * scale.at(index[1:2]) + shift.at(index[1:2]))
    if all(poly.product(shape) == 0 for shape, _ in op.results[1:]):
        return result, *(op.result(lambda index: element(0, index, dtype), number) for number in (1, 2))
    return result, op.result(lambda channel: mean.at(channel, dtype), 1), op.result(reciprocal_deviation, 2)
