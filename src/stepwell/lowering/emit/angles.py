"""Reduce an angle of any size to a whole number of quarter turns, and a rest within an eighth of a turn.

The angle is multiplied by 2/pi exactly, in pieces of f64, so that whole turns drop out. Nothing branches.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

from stepwell.ir.loops.expr import Expr, apply, as_float, compare, select


@functools.cache
def _two_over_pi(bits: int) -> int:
    """The first bits of 2/pi after the point, as an integer, from Machin's formula."""
    one = 1 << (bits + 32)

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (2 * one << bits) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def nearest_whole(x: Expr) -> Expr:
    return apply("math.roundeven", x)


def _modulo_four(x: Expr) -> Expr:
    return x - nearest_whole(x * 0.25) * 4


def _quarter_turns_of_double(x: Expr) -> tuple[Expr, Expr]:
    width = 26  # the product of two numbers of 26 and 27 bits is exact in f64
    count = math.ceil((1023 + 2 * 52 + 16) / width)  # for the largest exponent, and the closest that a multiple comes
    head = apply("arith.bitcast", apply("arith.bitcast", x, type="i64") & -(2**width), type="f64")
    quarters = rest = x.like(0)
    for number in range(1, count + 1):
        chunk = _two_over_pi(count * width) >> (count - number) * width & (2**width - 1)
        lift = 256 * (number * width > 900)  # the last chunks are too small for f64
        factor = float(Fraction(chunk << lift, 1 << number * width))
        for piece in (head, x - head):
            rest = rest + _modulo_four(piece * 2.0**-lift * factor)
            quarters, rest = quarters + nearest_whole(rest), rest - nearest_whole(rest)
    return quarters, rest


def _quarter_turns_of_single(x: Expr) -> tuple[Expr, Expr]:
    """Three chunks of 2/pi are enough, after those that would give only whole turns."""
    width, wide = 29, as_float(x, "f64")  # an f32 times so many bits is exact in f64
    whole = Fraction(_two_over_pi(8 * width), 1 << 8 * width)

    def chunks(skipped: int) -> list[float]:
        """Two chunks, and all that follows them."""
        first, second, third = (whole % Fraction(1, 1 << (skipped + number) * width) for number in range(3))
        return [float(first - second), float(second - third), float(third)]

    factors = list(map(wide.like, chunks(0)))
    for skipped in (1, 2, 3):
        is_past = compare(
            "ge", abs(x), 2.0 ** (23 + 2 + skipped * width)
        )  # its last bit times theirs is then 4 or more
        factors = [select(is_past, new, old) for new, old in zip(chunks(skipped), factors)]
    high, middle, low = _modulo_four(wide * factors[0]), _modulo_four(wide * factors[1]), wide * factors[2]
    quarters = nearest_whole(high + middle + low)
    return quarters, high - quarters + middle + low


def sine(x: Expr, quarters_ahead: int, series: Callable[[Expr, int], Expr]) -> Expr:
    """The sine of an angle plus some quarter turns, so that 1 gives its cosine.

    `series(square, first)` sums `(-square) ** n / (2 n + first)!` for the square of a rest.
    """
    quarters, rest = _quarter_turns_of_single(x) if x.type == "f32" else _quarter_turns_of_double(x)
    angle = select(compare("lt", abs(x), 0.78), x, as_float(rest * (math.pi / 2), x.type))
    quadrant = (
        apply("arith.fptosi", select(compare("eq", quarters, quarters), quarters, 0), type="i32") + quarters_ahead
    )
    value = select(compare("eq", quadrant & 1, 0), angle * series(angle * angle, 1), series(angle * angle, 0))
    return select(compare("lt", abs(x), math.inf), select(compare("eq", quadrant & 2, 0), value, -value), math.nan)
