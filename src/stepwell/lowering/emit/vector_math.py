"""The commonest functions on f32 as arithmetic that vectorizes, and fused multiply-adds for sums of products.

`tools/fit_math.py` derives the coefficients. `docs/numerics.md` gives the measured errors.
"""

import functools
import math
from collections.abc import Callable, Sequence

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Number, apply, compare, select
from stepwell.ir.loops.nest import Nest
from stepwell.lowering.description import Core
from stepwell.lowering.emit import angles

_EXP = (1, 1, 0.49999994, 0.166665196, 0.0416683964, 0.00836879667, 0.00138144335)
_LOG = (
    -0.499999881,
    0.333333254,
    -0.250015825,
    0.200019792,
    -0.166090727,
    0.141817391,
    -0.132429689,
    0.129049122,
    -0.0762238875,
)
_TANH = (
    (1, 0.133810252, 0.00349558704, 2.06090644e-05, 1.33546383e-08),
    (1, 0.467143416, 0.0258769784, 0.000328563299, 7.77654861e-07),
)
_ERF = (
    (1.12837911, 0.190404132, 0.052748438, 0.0037655253, 0.00028488203, 2.05012134e-06),
    (1, 0.502074003, 0.114108168, 0.0149690295, 0.00116251607, 3.80920392e-05),
)
# log(2) in two parts, of which the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3


def fma(a: Expr, b: Expr | Number, c: Expr | Number) -> Expr:
    return apply("math.fma", a, a.like(b), a.like(c))


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    return functools.reduce(lambda total, c: fma(total, x, c), coefficients[-2::-1], x.like(coefficients[-1]))


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Limit a value to a range. A NaN stays a NaN."""
    x = select(compare("lt", x, low), low, x)
    return select(compare("gt", x, high), high, x)


def _bits(x: Expr) -> Expr:
    return apply("arith.bitcast", x, type="i32" if x.type == "f32" else "f32")


def _shift(name: str, x: Expr, amount: int) -> Expr:
    return apply(f"arith.{name}", x, x.like(amount))


def exp(x: Expr) -> Expr:
    held = clamp(x, -104, 89)
    rounded = fma(held, 1 / math.log(2), _ROUNDER)
    whole = rounded - _ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, held))
    # The power of two is applied in halves, so that overflow and denormal results come out of the multiplication.
    power = _bits(rounded) + (2 * 127 - _ROUNDER_BITS)
    half = _shift("shrsi", power, 1)
    first, second = (_bits(_shift("shli", part, 23)) for part in (half, power - half))
    # An exact zero for masked scores: one that came from underflow would be slow on Intel processors.
    return polynomial(rest, _EXP) * select(compare("le", held, -104), 0, first) * second


def exp_at_most_one(x: Expr) -> Expr:
    """`exp` of an argument that is not positive, in about half the work. What would be a denormal may be 0."""
    held = select(compare("lt", x, -88), -88, x)
    rounded = fma(held, 1 / math.log(2), _ROUNDER + 127)  # its low bits are the biased exponent
    whole = rounded - (_ROUNDER + 127)
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, held))
    return polynomial(rest, _EXP) * _bits(_shift("shli", _bits(rounded), 23))


def log(x: Expr) -> Expr:
    is_denormal = compare("lt", x, 2.0**-126)
    shifted = _bits(select(is_denormal, x * 2.0**23, x)) - _SQRT_HALF_BITS
    power = apply("arith.sitofp", _shift("shrsi", shifted, 23), type="f32") - select(is_denormal, x.like(23), 0)
    f = _bits((shifted & 0x7FFFFF) + _SQRT_HALF_BITS) - 1
    result = fma(power, _LN2_HIGH, fma(f * f, polynomial(f, _LOG), power * _LN2_LOW) + f)
    result = select(compare("lt", x, math.inf), result, x)
    return select(compare("le", x, 0), select(compare("eq", x, 0), x.like(-math.inf), math.nan), result)


def _saturating(limit: float, top: Sequence[float], bottom: Sequence[float]) -> Callable[[Expr], Expr]:
    """An odd rational function that is exactly 1 from `limit` on."""

    def function(x: Expr) -> Expr:
        size = abs(x)
        square = x * x
        value = size * polynomial(square, top) / polynomial(square, bottom)
        value = select(compare("ge", size, limit), 1, select(compare("gt", value, 1), 1, value))
        return apply("math.copysign", value, x)

    return function


def _sine_series(square: Expr, first: int) -> Expr:
    return polynomial(square, [(-1) ** n / math.factorial(2 * n + first) for n in range(6 - first)])


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "math.sin": lambda x: angles.sine(x, 0, _sine_series),
    "math.cos": lambda x: angles.sine(x, 1, _sine_series),
    "math.exp": exp,
    "math.log": log,
    "math.tanh": _saturating(9, *_TANH),
    "math.erf": _saturating(3.92, *_ERF),
}


def expand(roots: Sequence[Expr], core: Core) -> tuple[Expr, ...]:
    """Replace the `FUNCTIONS` on f32 by their approximations, with no FMA if the core has none."""

    def approximate(part: Expr) -> Expr:
        return (
            FUNCTIONS[part.name](*part.args)
            if isinstance(part, Apply) and part.name in FUNCTIONS and part.type == "f32"
            else part
        )

    def unfuse(part: Expr) -> Expr:
        return (
            part.args[0] * part.args[1] + part.args[2] if isinstance(part, Apply) and part.name == "math.fma" else part
        )

    roots = expr.rewrite(roots, approximate)
    return roots if core.has_fma else expr.rewrite(roots, unfuse)


def with_vector_math(nest: Nest, core: Core) -> Nest:
    """Replace `exp` and the like by arithmetic that vectorizes."""
    return nest.with_expressions(expand(nest.expressions, core))


def fused(update: Expr, has_fma: bool = True) -> Expr:
    """Fuse a product into its accumulation. Nothing else is fused: `x * y - max(x * y)` must be able to reach 0."""
    if has_fma and isinstance(update, Apply) and update.name == "arith.addf":
        for total, term in (update.args, update.args[::-1]):
            if isinstance(total, Accumulator) and isinstance(term, Apply) and term.name == "arith.mulf":
                return fma(*term.args, total)  # type: ignore[call-arg]
    return update
