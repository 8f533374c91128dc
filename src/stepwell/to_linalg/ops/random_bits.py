"""Random numbers. Each element's draw is a hash of its position and of a number that is its operator's own."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Op

Draws: TypeAlias = Callable[[Shape], Expr]  # from an element's index to its 64 random bits
PRECISION = {dtype: bits + 1 for dtype, bits in dtypes.MANTISSA_BITS.items()}


def _shifted(x: Expr, bits: int) -> Expr:
    return apply("arith.shrui", x, x.like(bits))


def scrambled(counter: Expr) -> Expr:
    """64 bits in which each bit of the counter affects all, with the constants of SplitMix64."""
    x = counter * 0x9E3779B97F4A7C15
    x = (x ^ _shifted(x, 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ _shifted(x, 27)) * 0x94D049BB133111EB
    return x ^ _shifted(x, 31)


def fraction(bits: Expr, precision: int, dtype: str) -> Expr:
    """A uniform number in [0, 1), from the lowest `precision` of some random bits."""
    whole = dtypes.convert(bits & (2**precision - 1), "i64", "i32" if precision < 32 else "i64")
    return dtypes.convert(whole, whole.type, dtype) / (1 << precision)


def start_from_key(op: Op, number: int) -> Expr:
    """The start of the draws of a model's random operator of some number, which is new in each call."""
    return scrambled(expr.load(op.scope.random_key, (), ()) + number)


def draws_from(op: Op, start: Expr, shape: Sequence[Size]) -> Draws:
    first = op.map((), lambda _: start)
    return lambda index: scrambled(expr.word(poly.linearize(index, shape)) + first.at(()))


def standard_normal(bits: Expr, dtype: str) -> Expr:
    """The Box-Muller transform of two uniform numbers in (0, 1], with 24 bits each."""
    length, angle = (fraction(_shifted(bits, low), 24, dtype) + 2.0**-24 for low in (0, 32))
    return apply("math.sqrt", apply("math.log", length) * -2) * apply("math.cos", angle * math.tau)
