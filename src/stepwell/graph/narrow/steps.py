"""The arithmetic that quantizes a float: its magnitude, and its nearest whole number of steps."""

from stepwell.ir.analysis.dots import resized
from stepwell.ir.loops.expr import Expr, apply

# Adding it to a float below 2²² leaves the nearest integer in the low bits. Its own low 22 bits are zeros.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


def bits_of(value: Expr) -> Expr:
    return apply("arith.bitcast", value, type="i32")


def float_from(bits: Expr) -> Expr:
    return apply("arith.bitcast", bits, type="f32")


def magnitude_bits(value: Expr) -> Expr:
    """The magnitude of an f32 as an integer. Those are in the same order, and a NaN is the largest."""
    return bits_of(value) & (2**31 - 1)


def nearest_step(value: Expr, inverse: Expr, type: str) -> Expr:
    """A value times the inverse of its scale, rounded to an integer that it is known to fit.

    Where the scale is 0, infinite or a NaN, this is any number, and multiplying by the scale gives the right result.
    """
    return resized(bits_of(apply("math.fma", value, inverse, value.like(ROUNDER))), type)


def clamped(code: Expr, low: int, high: int) -> Expr:
    return apply("arith.minsi", apply("arith.maxsi", code, code.like(low)), code.like(high))
