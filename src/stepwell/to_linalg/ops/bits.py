"""Operators on how numbers are represented: exponents, neighbouring floats and common divisors."""

import math

from stepwell.ir.loops.expr import Expr, apply, bit_width, compare, const, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, element, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.pointwise import pointwise

_FRACTION_BITS, _BIAS = 52, 1023  # of an f64


def _bits(value: Expr) -> Expr:
    return apply("arith.bitcast", value, type=f"i{bit_width(value.type)}")


@lowers("nextafter")
def next_after(op: Op, a: Array, b: Array) -> Array:
    """The next float after `a` toward `b`.

    It works on the bits alone, since arithmetic may flush the denormals that lie next to zero.
    """
    width = bit_width(op.dtype)
    sign = -(2 ** (width - 1))

    def function(x: Expr, y: Expr) -> Expr:
        # Integers that are ordered as the floats are.
        start, end = (select(compare("lt", bits, 0), sign - bits, bits) for bits in map(_bits, (x, y)))
        moved = select(compare("eq", start, 0), (_bits(y) & sign) | 1, _bits(x) - 1)
        away = select(compare("lt", start, 0), compare("lt", end, start), compare("gt", end, start))
        moved = select(away & compare("ne", start, 0), _bits(x) + 1, moved)
        neighbour = apply("arith.bitcast", select(compare("eq", start, end), _bits(y), moved), type=op.dtype)
        x_is_nan, y_is_nan = (dtypes.is_nan(dtypes.convert(value, op.dtype, op.compute)) for value in (x, y))
        return select(x_is_nan, x, select(y_is_nan, y, neighbour))

    return pointwise(op, function, a, b, dtype=op.dtype)


@lowers("frexp.Tensor")
def split_exponent(op: Op, x: Array) -> tuple[Array, Array]:
    def parts(index: Shape) -> tuple[Expr, Expr]:
        value = x.at(index, "f64")
        is_denormal = compare("lt", abs(value), 2.0 ** (1 - _BIAS))
        bits = _bits(select(is_denormal, value * 2.0**_FRACTION_BITS, value))
        field = (2 * _BIAS + 1) << _FRACTION_BITS
        exponent = apply("arith.shrui", bits & field, bits.like(_FRACTION_BITS)) - (_BIAS - 1)
        exponent = select(is_denormal, exponent - _FRACTION_BITS, exponent)
        fraction = apply("arith.bitcast", (bits & ~field) | ((_BIAS - 1) << _FRACTION_BITS), type="f64")
        splits = compare("gt", abs(value), 0) & compare("lt", abs(value), math.inf)
        return select(splits, fraction, value), dtypes.convert(select(splits, exponent, 0), "i64", "i32")

    return op.result(lambda index: parts(index)[0]), op.result(lambda index: parts(index)[1], 1)


@lowers("gcd")
def greatest_common_divisor(op: Op, a: Array, b: Array) -> Array:
    """Euclid's algorithm, for as many steps as its worst case takes: under one and a half for each bit."""

    def size(x: Array, index: Shape) -> Expr:
        return abs(dtypes.convert(element(x, index, op.dtype), op.dtype, "i64"))

    def step(index: Shape, position: Shape, x: Expr, y: Expr) -> list[Expr]:
        starts = compare("eq", scalar(position[0], "i64"), 0)
        x, y = select(starts, size(a, index), x), select(starts, size(b, index), y)
        done = compare("eq", y, 0)
        return [select(done, x, y), apply("arith.remui", x, select(done, 1, y))]

    steps = bit_width(dtypes.storage(op.dtype)) * 3 // 2 + 2
    return op.finish(op.fold(op.shape, [steps], [const(0, "i64")] * 2, step)[0])
