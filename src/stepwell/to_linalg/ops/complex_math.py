"""Arithmetic and elementary functions of complex numbers, as formulas of their parts.

Results are those of C for finite operands. Where a part is infinite, a result may be a NaN that in C is not.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.complex_arrays import Complex, of_parts
from stepwell.to_linalg.builder.op import Array, Op, element, scalar
from stepwell.to_linalg.ops.pointwise import hypotenuse


def _math(name: str, *arguments: Expr) -> Expr:
    return apply(f"math.{name}", *arguments)


def _is_zero(x: Expr) -> bool:
    """Whether an expression is the constant 0, as the imaginary part of a real operand is. Its terms are left out."""
    return x is x.like(0)


def _sum_of_products(*factors: tuple[Expr, Expr]) -> Expr:
    terms = [a * b for a, b in factors if not _is_zero(a) and not _is_zero(b)]
    return sum(terms[1:], terms[0]) if terms else factors[0][0].like(0)


@dataclass(frozen=True)
class Number:
    """A complex number in the body of an operation."""

    real: Expr
    imag: Expr

    def like(self, value: complex) -> Number:
        return Number(self.real.like(value.real), self.real.like(value.imag))

    def __add__(self, other: Number) -> Number:
        return Number(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Number) -> Number:
        return Number(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Number:
        return Number(-self.real, -self.imag)

    def __mul__(self, other: Number) -> Number:
        if any(_is_zero(z.real) and _is_zero(z.imag) for z in (self, other)):  # a NaN times 0 must stay one
            real = self.real * other.real - self.imag * other.imag
            return Number(real, self.real * other.imag + self.imag * other.real)
        minus = self.imag if _is_zero(self.imag) else -self.imag
        return Number(
            _sum_of_products((self.real, other.real), (minus, other.imag)),
            _sum_of_products((self.real, other.imag), (self.imag, other.real)),
        )

    def __truediv__(self, other: Number) -> Number:
        if _is_zero(other.imag):
            return Number(self.real / other.real, self.imag / other.real)
        # The divisor is scaled by its larger part, so that no square overflows.
        size = dtypes.extremum("max", abs(other.real), abs(other.imag), other.real.type)
        by_zero = compare("eq", size, 0)
        unit = Number(select(by_zero, 1, other.real / size), select(by_zero, 0, -other.imag / size))
        product, norm = self * unit, unit.real * unit.real + unit.imag * unit.imag
        return Number(product.real / norm / size, product.imag / norm / size)

    def __abs__(self) -> Expr:
        return hypotenuse(self.real, self.imag)


def choose(condition: Expr, a: Number, b: Number) -> Number:
    return Number(select(condition, a.real, b.real), select(condition, a.imag, b.imag))


def equal(a: Number, b: Number) -> Expr:
    return compare("eq", a.real, b.real) & compare("eq", a.imag, b.imag)


def _scaled(size: Expr, factor: Expr) -> Expr:
    """A product that is 0 with its `factor`, even if the `size` has overflowed."""
    return select(compare("eq", factor, 0), factor, size * factor)


def exp(z: Number) -> Number:
    size = _math("exp", z.real)
    return Number(size * _math("cos", z.imag), _scaled(size, _math("sin", z.imag)))


def expm1(z: Number) -> Number:
    half = _math("sin", z.imag / 2)
    return Number(_math("expm1", z.real) * _math("cos", z.imag) - 2 * half * half, exp(z).imag)


def log(z: Number) -> Number:
    return Number(_math("log", abs(z)), _math("atan2", z.imag, z.real))


def log1p(z: Number) -> Number:
    plain, near = log(Number(z.real + 1, z.imag)), _math("log1p", z.real * (z.real + 2) + z.imag * z.imag) / 2
    return Number(select(compare("lt", abs(z), 0.5), near, plain.real), plain.imag)


def sqrt(z: Number) -> Number:
    large = _math("sqrt", abs(z) / 2 + abs(z.real) / 2)
    small, is_left = select(compare("eq", large, 0), 0, abs(z.imag) / (2 * large)), compare("lt", z.real, 0)
    return Number(select(is_left, small, large), _math("copysign", select(is_left, large, small), z.imag))


def power(base: Number, exponent: Number) -> Number:
    zero, one = base.like(0), base.like(1)
    vanishes = equal(base, zero) & compare("gt", exponent.real, 0)
    return choose(equal(exponent, zero), one, choose(vanishes, zero, exp(exponent * log(base))))


def sinh(z: Number) -> Number:
    return Number(_math("sinh", z.real) * _math("cos", z.imag), _scaled(_math("cosh", z.real), _math("sin", z.imag)))


def cosh(z: Number) -> Number:
    return Number(_math("cosh", z.real) * _math("cos", z.imag), _scaled(_math("sinh", z.real), _math("sin", z.imag)))


def tanh(z: Number) -> Number:
    """The quotient of `tanh(x) + i tan(y)` and `1 + i tanh(x) tan(y)`, in which nothing overflows."""
    x, y = _math("tanh", z.real), _math("tan", z.imag)
    return Number(x, y) / Number(x.like(1), x * y)


def _turned(function: Callable[[Number], Number], turns_back: bool, z: Number) -> Number:
    """A circular function from its hyperbolic one, which is applied to `i z`."""
    value = function(Number(-z.imag, z.real))
    return Number(value.imag, -value.real) if turns_back else value


def sign(z: Number) -> Number:
    return choose(equal(z, z.like(0)), z, z / Number(abs(z), z.real.like(0)))


sin, cos, tan = (functools.partial(_turned, function, function is not cosh) for function in (sinh, cosh, tanh))
# The functions of one number, by their names in MLIR's math dialect.
FUNCTIONS: dict[str, Callable[[Number], Number]] = {
    "cos": cos,
    "cosh": cosh,
    "exp": exp,
    "exp2": lambda z: exp(z * z.like(math.log(2))),
    "expm1": expm1,
    "log": log,
    "log10": lambda z: log(z) / z.like(math.log(10)),
    "log1p": log1p,
    "log2": lambda z: log(z) / z.like(math.log(2)),
    "rsqrt": lambda z: z.like(1) / sqrt(z),
    "sigmoid": lambda z: z.like(1) / (z.like(1) + exp(-z)),
    "sin": sin,
    "sinh": sinh,
    "sqrt": sqrt,
    "tan": tan,
    "tanh": tanh,
}


def number_at(operand: Any, index: Shape, dtype: str) -> Number:
    """The element of a real or a complex operand that is broadcast to an index, with parts of type `dtype`."""
    if isinstance(operand, Complex | complex):
        return Number(element(operand.real, index, dtype), element(operand.imag, index, dtype))
    return Number(element(operand, index, dtype), scalar(0, dtype))


def pointwise(op: Op, function: Callable[..., Number | Expr], *operands: Any) -> Complex | Array:
    """Apply a function of `Number`s to broadcast operands. Its result is a `Number`, a real number or a boolean."""
    parts = of_parts(op)
    widths = [x.real.dtype for x in operands if isinstance(x, Complex)]
    widths += [x.dtype for x in operands if isinstance(x, Array) and x.rank and expr.is_float(x.dtype)]
    dtype = parts.compute if op.dtype != "i1" else dtypes.widened(max(widths, default="f64"))
    value = function(*(number_at(x, poly.counters(len(op.shape)), dtype) for x in operands))
    if isinstance(value, Number):
        return Complex(parts.result(lambda _: value.real), parts.result(lambda _: value.imag))
    return op.result(lambda _: value)


def product(op: Op, multiply: Callable[[Array, Array], Array], a: Complex, b: Complex) -> Complex:
    """A product of complex tensors, such as of matrices, from the four of their parts."""
    (real, mixed), (crossed, imag) = ([multiply(x, y) for y in (b.real, b.imag)] for x in (a.real, a.imag))
    return Complex(
        op.map(real.shape, lambda i: real.at(i) - imag.at(i)), op.map(real.shape, lambda i: mixed.at(i) + crossed.at(i))
    )
