"""Conversions between element types."""

import math

from stepwell.ir.loops.expr import Expr, Index, apply, bit_width, compare, is_float, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.stablehlo.lowering import Node, lowers
from stepwell.to_linalg.stablehlo.pointwise import pointwise


@lowers("convert", "arith.index_cast")
def convert(op: Node, x: Array) -> Array:
    """Convert an array's elements. A float becomes the nearest integer toward zero that the type has, and NaN 0."""

    def saturated(value: Expr) -> Expr:
        least, most = dtypes.limits(op.dtype)
        below, above = compare("le", value, least), compare("ge", value, most + 1)
        safe = select(below | above | dtypes.is_nan(value), 0, value)
        whole = apply("arith.fptosi" if least else "arith.fptoui", safe, type=dtypes.storage(op.dtype))
        return select(below, least, select(above, most, whole))

    if x.dtype == op.dtype:
        return x
    if is_float(x.dtype) and dtypes.category(op.dtype) == 1:
        return pointwise(op, saturated, x)
    return op.map(x.shape, lambda index: op.read(x, index, op.dtype), op.dtype)


def _reinterpreted(value: Expr, type: str) -> Expr:
    return value if value.type == type else apply("arith.bitcast", value, type=type)


@lowers("bitcast_convert")
def bitcast_convert(op: Node, x: Array) -> Array:
    """Reinterpret an array's bits. The narrower type has a last dimension of parts, with the lowest first."""
    type, old, new = dtypes.storage(op.dtype), bit_width(x.tensor.type), bit_width(dtypes.storage(op.dtype))

    def bits(index: Shape) -> Expr:
        return _reinterpreted(x.at(index), f"i{old}")

    def part(index: Shape) -> Expr:
        amount = apply("arith.index_cast", Index(index[-1] * new), type=f"i{old}")
        return apply("arith.trunci", apply("arith.shrui", bits(index[:-1]), amount), type=f"i{new}")

    def joined(index: Shape) -> Expr:
        parts = [apply("arith.extui", bits((*index, number)), type=f"i{new}") for number in range(new // old)]
        return sum((value * (1 << old * number) for number, value in enumerate(parts) if number), parts[0])

    shape, value = (
        (x.shape, bits) if old == new else ((*x.shape, old // new), part) if old > new else (x.shape[:-1], joined)
    )
    return op.map(shape, lambda index: _reinterpreted(value(index), type), op.dtype)


@lowers("reduce_precision")
def reduce_precision(op: Node, x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round the mantissa to even, and then send what the exponent cannot hold to infinity or to zero."""
    width, mantissa = bit_width(x.dtype), dtypes.MANTISSA_BITS[x.dtype]
    exponent, dropped = width - 1 - mantissa, mantissa - mantissa_bits

    def function(value: Expr) -> Expr:
        bits = _reinterpreted(value, f"i{width}")
        if dropped > 0:
            is_odd = apply("arith.shrui", bits, bits.like(dropped)) & 1
            bits = (bits + is_odd + ((1 << dropped - 1) - 1)) & -(1 << dropped)
        if exponent_bits < exponent:
            infinity, bias, reach = (
                ((1 << exponent) - 1) << mantissa,
                (1 << exponent - 1) - 1,
                (1 << exponent_bits - 1) - 1,
            )
            power, zero = bits & infinity, bits & (1 << width - 1)
            bits = select(compare("gt", power, (bias + reach) << mantissa), zero | infinity, bits)
            bits = select(compare("le", power, (bias - reach) << mantissa), zero, bits)
        is_nan = dtypes.is_nan(dtypes.convert(value, x.dtype, op.compute))
        return select(is_nan, value if mantissa_bits else math.inf, _reinterpreted(bits, x.dtype))

    return pointwise(op, function, x, widens=False)
