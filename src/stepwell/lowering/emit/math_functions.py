"""The math dialect's functions as arithmetic, on f32 and f64, for hardware that has no math library.

Each reduces its argument and sums a power series, with as many terms as the type needs. None relies on a
multiply-add being fused. `docs/numerics.md` gives the errors.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Expr, Number, apply, bit_width, compare, select
from stepwell.lowering.emit import angles, vector_math
from stepwell.lowering.emit.angles import nearest_whole
from stepwell.lowering.emit.vector_math import clamp, fma, polynomial

FRACTION_BITS = {"f32": 23, "f64": 52}
BIAS = {"f32": 127, "f64": 1023}
_LN2 = math.log(2)
# log(2) in two parts, of which the first has so few bits that its product with an exponent is exact.
_LN2_PARTS = {"f32": (355 / 512, _LN2 - 355 / 512), "f64": (6.93147180369123816490e-01, 1.90821492927058770002e-10)}


def _series(x: Expr, reach: float, coefficient: Callable[[int], float]) -> Expr:
    """A power series, with the terms that matter while `abs(x) <= reach`."""
    least = abs(coefficient(0)) * 2.0 ** -(FRACTION_BITS[x.type] + 3)
    count = next(n for n in range(2, 64) if abs(coefficient(n)) * reach**n < least)
    return polynomial(x, [coefficient(n) for n in range(count)])


def bits_of(x: Expr) -> Expr:
    return apply("arith.bitcast", x, type=f"{'i' if expr.is_float(x.type) else 'f'}{bit_width(x.type)}")


def shifted(name: str, x: Expr, amount: Expr | int) -> Expr:
    return apply(f"arith.{name}", x, x.like(amount))


def _sqrt(x: Expr) -> Expr:
    return apply("math.sqrt", x)


def _signed(size: Expr | Number, sign: Expr) -> Expr:
    return apply("math.copysign", sign.like(size), sign)


def _is_nan(x: Expr) -> Expr:
    return compare("ne", x, x)


def scaled(x: Expr, power: Expr) -> Expr:
    """Compute `x * 2**power` in two steps, so that overflow and denormals come out of the multiplication."""
    biased, fraction = power + 2 * BIAS[x.type], FRACTION_BITS[x.type]
    half = shifted("shrsi", biased, 1)
    first, second = (bits_of(shifted("shli", part, fraction)) for part in (half, biased - half))
    return x * first * second


def _power_of_two(x: Expr) -> tuple[float, float]:
    """Two exponents of 2: below the first every result underflows, and above the second it overflows."""
    return -(BIAS[x.type] + FRACTION_BITS[x.type] + 2), BIAS[x.type] + 2


def _grown(rest: Expr, whole: Expr) -> Expr:
    """`exp(rest) * 2**whole`, for a small `rest`. If that is a NaN, `whole` may be one too."""
    power = apply("arith.fptosi", select(_is_nan(whole), 0, whole), type=f"i{bit_width(rest.type)}")
    return scaled(_series(rest, 0.35, lambda n: 1 / math.factorial(n)), power)


def exp(x: Expr) -> Expr:
    (low, high), (big, small) = _power_of_two(x), _LN2_PARTS[x.type]
    held = clamp(x, low * _LN2, high * _LN2)
    whole = nearest_whole(held * (1 / _LN2))
    return _grown(fma(whole, -small, fma(whole, -big, held)), whole)


def exp2(x: Expr) -> Expr:
    held = clamp(x, *_power_of_two(x))
    return _grown((held - nearest_whole(held)) * _LN2, nearest_whole(held))


def expm1(x: Expr) -> Expr:
    return select(compare("lt", abs(x), 0.7), x * _series(x, 0.7, lambda n: 1 / math.factorial(n + 1)), exp(x) - 1)


def _log_near_one(excess: Expr, reach: float) -> Expr:
    ratio = excess / (excess + 2)
    return ratio * _series(ratio * ratio, reach**2, lambda n: 2 / (2 * n + 1))


def _logarithm(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    result = select(compare("lt", x, math.inf), combine(*_log_parts(x)), x)
    return select(compare("le", x, 0), select(compare("eq", x, 0), x.like(-math.inf), math.nan), result)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """The nearest exponent of a positive number, and the logarithm of what remains."""
    fraction, width = FRACTION_BITS[x.type], bit_width(x.type) // 8
    root_half = int(np.array(math.sqrt(0.5), f"f{width}").view(f"i{width}"))
    is_denormal = compare("lt", x, 2.0 ** (1 - BIAS[x.type]))
    moved = bits_of(select(is_denormal, x * 2.0**fraction, x)) - root_half
    power = apply("arith.sitofp", shifted("shrsi", moved, fraction), type=x.type)
    rest = bits_of((moved & (2**fraction - 1)) + root_half)
    return power - select(is_denormal, x.like(fraction), 0), _log_near_one(rest - 1, 0.172)


def log(x: Expr) -> Expr:
    big, small = _LN2_PARTS[x.type]
    return _logarithm(x, lambda power, rest: fma(power, big, fma(power, small, rest)))


def log2(x: Expr) -> Expr:
    return _logarithm(x, lambda power, rest: fma(rest, 1 / _LN2, power))


def log10(x: Expr) -> Expr:
    """The logarithm to base 10, which is exact for a power of ten."""
    result = log(x) * (1 / math.log(10))
    whole = nearest_whole(result)
    return select(compare("le", abs(result - whole), abs(whole) * 2.0 ** -FRACTION_BITS[x.type]), whole, result)


def log1p(x: Expr) -> Expr:
    return select(compare("lt", abs(x), 0.5), _log_near_one(x, 1 / 3), log(x + 1))


def cbrt(x: Expr) -> Expr:
    guess = exp(log(abs(x)) * (1 / 3))
    better = guess + (abs(x) / (guess * guess) - guess) * (1 / 3)
    return select(compare("eq", x, 0) | compare("eq", abs(x), math.inf), x, _signed(better, x))


def power(x: Expr, y: Expr) -> Expr:
    size, is_whole = abs(x), compare("eq", nearest_whole(y), y)
    exponent, rest = _log_parts(size)
    held = clamp(y, -(2.0**70), 2.0**70)
    head = bits_of(bits_of(held) & -(2**12))  # whose product with an exponent is exact
    big, small = head * exponent, fma(held - head, exponent, held * (rest * (1 / _LN2)))
    low, high = _power_of_two(x)
    whole = nearest_whole(clamp(big + small, low, high))
    result = _grown(clamp((big - whole) + small, -0.51, 0.51) * _LN2, whole)
    result = select(is_whole & compare("gt", y, 0) & compare("eq", nearest_whole(x), x), nearest_whole(result), result)
    vanishes = compare("eq", size, 0) ^ compare("lt", y, 0)
    is_extreme = compare("eq", size, 0) | compare("eq", size, math.inf)
    result = select(is_extreme, select(vanishes, x.like(0), math.inf), result)
    result = select(is_whole & compare("ne", nearest_whole(y * 0.5) * 2, y), _signed(result, x), result)
    has_no_value = _is_nan(x) | _is_nan(y) | (compare("lt", x, 0) & compare("gt", x, -math.inf) & ~is_whole)
    return select(compare("eq", y, 0) | compare("eq", x, 1), 1, select(has_no_value, math.nan, result))


def _sine(x: Expr, quarters_ahead: int) -> Expr:
    def series(square: Expr, first: int) -> Expr:
        return _series(square, 0.62, lambda n: (-1) ** n / math.factorial(2 * n + first))

    return angles.sine(x, quarters_ahead, series)


def atan2(y: Expr, x: Expr) -> Expr:
    is_steep = compare("gt", abs(y), abs(x))
    small, big = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    slope = select(compare("eq", big, 0), small, select(compare("eq", small, big), 1, small / big))
    is_far = compare("gt", slope, 0.42)
    near = select(is_far, (slope - 1) / (slope + 1), slope)
    angle = near * _series(near * near, 0.42**2, lambda n: (-1) ** n / (2 * n + 1))
    angle = select(is_far, angle + math.pi / 4, angle)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return _signed(select(compare("lt", bits_of(x), 0), math.pi - angle, angle), y)


def _leg(x: Expr) -> Expr:
    return select(compare("gt", abs(x), 1), math.nan, _sqrt((1 - x) * (x + 1)))


def _half_exp(x: Expr) -> Expr:
    """Half of `exp(x)`, computed so that it overflows no sooner than its result does."""
    root = exp(abs(x) * 0.5)
    return select(compare("lt", abs(x), 80), exp(abs(x)) * 0.5, (root * 0.5) * root)


def sinh(x: Expr) -> Expr:
    small = x * _series(x * x, 1, lambda n: 1 / math.factorial(2 * n + 1))
    return select(compare("lt", abs(x), 1), small, _signed(_half_exp(x) - 0.25 / _half_exp(x), x))


def tanh(x: Expr) -> Expr:
    grown = expm1(clamp(abs(x), 0, 20) * 2)
    return _signed(grown / (grown + 2), x)


def asinh(x: Expr) -> Expr:
    size = abs(x)
    small = log1p(size + x * x / (_sqrt(x * x + 1) + 1))
    return _signed(select(compare("gt", size, 2**28), log(size) + _LN2, small), x)


def acosh(x: Expr) -> Expr:
    small = log1p((x - 1) + _sqrt((x - 1) * (x + 1)))
    return select(compare("lt", x, 1), math.nan, select(compare("gt", x, 2**28), log(x) + _LN2, small))


def atanh(x: Expr) -> Expr:
    return select(compare("gt", abs(x), 1), math.nan, _signed(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x))


@functools.cache
def _tail_coefficients(degree: int) -> list[float]:
    """`x * exp(x*x) * erfc(x)` from 1 on, in powers of `(x - 4) / (x + 2)`, fitted to its continued fraction."""
    t = np.polynomial.chebyshev.chebpts1(2000)  # so many that their rounding averages out
    x, coefficients = (2 * t + 4) / (1 - t), np.zeros(degree + 1)
    tail = x / functools.reduce(lambda rest, n: x + n / 2 / rest, range(400, 0, -1), x) / math.sqrt(math.pi)
    for _ in range(2):
        coefficients += np.polynomial.chebyshev.chebfit(
            t, tail - np.polynomial.chebyshev.chebval(t, coefficients), degree
        )
    return list(np.polynomial.chebyshev.cheb2poly(coefficients))


def _erf_below_one(x: Expr) -> Expr:
    return x * _series(x * x, 1, lambda n: (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1))


def _erfc_above_one(x: Expr) -> Expr:
    size = clamp(abs(x), 1, 28)
    head = bits_of(bits_of(size) & -(2 ** (FRACTION_BITS[x.type] // 2 + 1)))  # whose square is exact
    tail = polynomial((size - 4) / (size + 2), _tail_coefficients(10 if x.type == "f32" else 24))
    return exp(-(head * head)) * (exp((head - size) * (head + size)) * tail / size)


def erf(x: Expr) -> Expr:
    return select(compare("lt", abs(x), 1), _erf_below_one(x), _signed(1 - _erfc_above_one(x), x))


def erfc(x: Expr) -> Expr:
    tail = _erfc_above_one(x)
    return select(compare("lt", abs(x), 1), 1 - _erf_below_one(x), select(compare("lt", x, 0), 2 - tail, tail))


def _to(x: Expr, type: str) -> Expr:
    name = "arith.extf" if bit_width(type) > bit_width(x.type) else "arith.truncf"
    return x if x.type == type else apply(name, x, type=type)


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{f.__name__: f for f in (exp, exp2, expm1, log, log2, log10, log1p, cbrt, atan2, erf, erfc)},
    **{f.__name__: f for f in (sinh, tanh, asinh, acosh, atanh)},
    "powf": lambda x, y: _to(power(_to(x, "f64"), _to(y, "f64")), x.type),
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 1),
    "tan": lambda x: _sine(x, 0) / _sine(x, 1),
    "atan": lambda x: atan2(x, x.like(1)),
    "asin": lambda x: atan2(x, _leg(x)),
    "acos": lambda x: atan2(_leg(x), x),
    "cosh": lambda x: _half_exp(x) + 0.25 / _half_exp(x),
}
_FITTED = ("math.log", "math.tanh", "math.erf")  # shorter on f32 than a series
_MOVES = ("arith.select", "arith.bitcast", "arith.extf", "arith.truncf")


def _expanded(part: Expr) -> Expr:
    if not isinstance(part, Apply):
        return part
    if part.name not in _MOVES and any(e.type in ("f16", "bf16") for e in (part, *part.args)):
        args = [_to(arg, "f32") if expr.is_float(arg.type) else arg for arg in part.args]
        is_float = expr.is_float(part.type)
        wide = _expanded(apply(part.name, *args, type="f32" if is_float else part.type, attributes=part.attributes))
        return _to(wide, part.type) if is_float else wide
    if part.name in _FITTED and part.type == "f32":
        return vector_math.FUNCTIONS[part.name](*part.args)
    function = _FUNCTIONS.get(part.name.removeprefix("math."))
    return function(*part.args) if function else part


def expand(roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """Replace the math dialect's functions by arithmetic. What is asked of f16 and bf16 is computed in f32."""
    return expr.rewrite(roots, _expanded)
