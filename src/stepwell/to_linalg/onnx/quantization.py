"""Quantizing, dequantizing, and products of quantized tensors, which are summed exactly in 32-bit integers."""

import operator
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, element, with_item
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import pointwise, stretched
from stepwell.to_linalg.onnx.products import matrix_product
from stepwell.to_linalg.onnx.reductions import along
from stepwell.to_linalg.onnx.small_types import encode, expanded, integer_limits
from stepwell.to_linalg.ops.quantization import clamped_code


def spread(op: Node, part: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or a zero point, in an ordinary type and in a shape that `element` broadcasts over a tensor."""
    part = expanded(op, part)
    if poly.product(part.shape) == 1:
        return part.reshape(())
    dim = op.axis(axis, x.rank)
    if block_size <= 0:
        return stretched(op, part.reshape(part.shape + (1,) * (x.rank - dim - 1)) if part.rank == 1 else part, x)
    if part.rank != x.rank:
        raise op.invalid(f"has blocks of rank {part.rank} for an input of rank {x.rank}")
    for size, needed in zip(part.shape, with_item(x.shape, dim, poly.ceil_div(x.shape[dim], block_size))):
        op.same_size([size, needed], "numbers of blocks given and needed")
    return op.map(x.shape, lambda index: part.at(with_item(index, dim, index[dim] // block_size)), part.dtype)


def _rounded_to(value: Expr, dtype: str) -> Expr:
    return dtypes.convert(dtypes.convert(value, value.type, dtype), dtype, dtypes.widened(dtype))


def saturated(op: Node, steps: Array, zero: Array | None, dtype: str, saturate: int = 1) -> Array:
    """Round real numbers of steps, add a zero point that `spread` gave, and clamp the sum to `dtype`."""

    def value(index: Shape) -> Expr:
        real, offset = steps.at(index), element(zero or 0, index, steps.dtype)
        if not (limits := integer_limits(dtype)):
            return encode(real + offset if zero else real, real.type, dtype, bool(saturate))
        code = clamped_code(apply("math.roundeven", real) + offset, *limits)
        return encode(code, "i32", dtype) if dtype in dtypes.SMALL else dtypes.convert(code, "i32", dtype)

    if dtype not in (*dtypes.SMALL, "i8", "u8", "i16", "u16"):
        raise op.unsupported(f"cannot quantize to {dtypes.NAMES[dtype]}")
    return op.map(steps.shape, value, dtype)


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    op: Node,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = zero.dtype if zero else op.element_type(output_dtype) if output_dtype else "u8"
    scale, zero = spread(op, scale, x, axis, block_size), zero and spread(op, zero, x, axis, block_size)
    narrow = op.element_type(precision) if precision else scale.dtype if is_float(scale.dtype) else "f64"

    def quotient(index: Shape) -> Expr:
        top, bottom = (_rounded_to(element(part, index, narrow), narrow) for part in (x, scale))
        return _rounded_to(top / bottom, narrow)

    return saturated(op, op.map(x.shape, quotient), zero, dtype, saturate)


def centered(op: Node, x: Array, zero: Array | None, axis: int, block_size: int = 0) -> Array:
    """A tensor less its zero point, as i32 or f32."""
    x = expanded(op, x)
    dtype, zero = "f32" if is_float(x.dtype) else "i32", zero and spread(op, zero, x, axis, block_size)
    return op.map(x.shape, lambda i: x.at(i, dtype) - element(zero, i, dtype) if zero else x.at(i, dtype))


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    op: Node,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    steps, scale = centered(op, x, zero, axis, block_size), spread(op, scale, x, axis, block_size)
    op = op.giving((x.shape, op.element_type(output_dtype) if output_dtype else scale.dtype))
    if not is_float(op.dtype):
        raise op.invalid(f"dequantizes to {dtypes.NAMES[op.dtype]}")
    return op.result(lambda index: steps.at(index, op.compute) * element(scale, index, op.compute))


@lowers("DynamicQuantizeLinear")
def quantize_dynamically(op: Node, x: Array) -> tuple[Array, Array, Array]:
    def step(least: Expr, most: Expr) -> Expr:
        return select(compare("eq", most, least), 1, (most - least) / 255)

    reduction, _ = along(op, x, range(x.rank))
    low, high = (
        reduction.then(
            reduction.apply(kind, x.dtype, x.at), lambda v: dtypes.extremum(kind, v, v.like(0), x.dtype)
        ).reshape(())
        for kind in ("min", "max")
    )
    scale = pointwise(op, step, low, high)
    zero = saturated(op, pointwise(op, lambda least, size: -least / size, low, scale), None, "u8")
    return quantize(op, x, scale, zero), scale, zero


@lowers("MatMulInteger")
def integer_product(op: Node, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    return matrix_product(op, centered(op, a, a_zero, -2), centered(op, b, b_zero, -1))


@lowers("com.microsoft.MatMulIntegerToFloat")
def scaled_product(
    op: Node,
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """A product of integers as real numbers. The scales and the zero points are for a tensor, or for each column."""
    sums = integer_product(op, a, b, a_zero, b_zero)
    scale = pointwise(op, operator.mul, *(spread(op, each, sums, -1) for each in (a_scale, b_scale)))
    shift, op = bias and stretched(op, bias, sums), op.giving((sums.shape, b_scale.dtype))

    def value(index: Shape) -> Expr:
        real = sums.at(index, op.compute) * element(scale, index, op.compute)
        return real + element(shift, index, op.compute) if shift else real

    return op.result(value)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantized_product(
    op: Node, a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    codes, scale, zero = quantize_dynamically(op, a)
    return scaled_product(op, codes, b, scale, b_scale, zero, b_zero, bias)


def requantized(op: Node, sums: Array, scales: tuple[Array, Array], scale: Array, zero: Array) -> Array:
    """Quantize sums of products, given the two factors' scales from `spread`, and the result's scale and zero."""
    ratio = pointwise(op, lambda a, b, c: a * b / c, *scales, spread(op, scale, sums, -1), dtype="f32")
    steps = op.map(sums.shape, lambda index: sums.at(index, "f32") * element(ratio, index, "f32"))
    return saturated(op, steps, spread(op, zero, sums, -1), zero.dtype)


@lowers("QLinearMatMul")
def quantized_product(
    op: Node,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    left, right = centered(op, a, a_zero, -2), centered(op, b, b_zero, -1)
    if left.dtype != right.dtype:
        left, right = (op.giving((x.shape, "f32")).finish(x) for x in (left, right))
    sums = matrix_product(op, left, right)
    rows = spread(op, a_scale, sums, -2 if b.rank > 1 else -1)
    return requantized(op, sums, (rows, spread(op, b_scale, sums, -1)), scale, zero)


@lowers("ConvInteger")
def integer_convolution(
    op: Node, x: Array, weight: Array, x_zero: Array | None = None, weight_zero: Array | None = None, **geometry: Any
) -> Array:
    sums: Array = op.call("Conv", centered(op, x, x_zero, 1), centered(op, weight, weight_zero, 0), **geometry)
    return sums


@lowers("QLinearConv")
def quantized_convolution(
    op: Node,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weight: Array,
    weight_scale: Array,
    weight_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    **geometry: Any,
) -> Array:
    sums = integer_convolution(op, x, weight, x_zero, weight_zero, **geometry)
    if bias:
        sums = pointwise(op, dtypes.add, sums, spread(op, bias, sums, 1))
    return requantized(op, sums, (spread(op, x_scale, sums, 1), spread(op, weight_scale, sums, 1)), scale, zero)
