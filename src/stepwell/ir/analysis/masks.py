"""Tell from a mask alone, before any product is computed, that a score of attention will have no weight."""

import math

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr

NEVER = expr.const(0, "i1")
# Models mask with minus infinity, or with their type's least number. The second hides a score only beside a real one.
_MASKED, _REAL = -1e30, -1e20
# The bits of 2**30 as an f32. A product of smaller operands, times a modest scale, is far too small to undo a mask.
MODERATE_BITS = (127 + 30) << 23
_MOST_SCALE = 2**10


def is_real(peak: Expr) -> Expr:
    """Whether a row's largest score is one that no mask has lowered."""
    return expr.compare("gt", peak, _REAL)


def is_hidden(score: Expr, peak: Expr) -> Expr:
    """A condition under which a score gets no weight, if its operands are moderate. `peak` is its row's largest yet."""
    limit = expr.select(is_real(peak), peak.like(_MASKED), -math.inf)

    def hidden(part: Expr) -> Expr:
        if isinstance(part, Const) and not -math.inf < part.value <= _MASKED:
            return expr.const(part.value == -math.inf, "i1")
        name, args = part.name if isinstance(part, Apply) else "", part.args
        if name == "arith.select" and not args[0].accumulates:
            chosen, other = map(hidden, args[1:])
            return (args[0] & chosen) | (~args[0] & other)
        if name in ("arith.extf", "arith.truncf"):
            return hidden(args[0])
        if not part.accumulates:
            cast = "arith.truncf" if part.type == "f64" else "arith.extf"
            return expr.compare("le", part if part.type == "f32" else expr.apply(cast, part, type="f32"), limit)
        if name == "arith.addf":  # beside the scaled product alone: a NaN from anywhere else must still show
            return next((hidden(a) for a, b in (args, args[::-1]) if _scale_of_product(b) <= _MOST_SCALE), NEVER)
        return NEVER

    return hidden(score)


def finite_peak(peak: Expr) -> Expr:
    """What to subtract from some scores: their peak, or 0 if all of them are hidden, which gives powers of 0."""
    return expr.select(expr.compare("eq", peak, -math.inf), 0, peak)


def _scale_of_product(part: Expr) -> float:
    """A bound on how many times larger than the product an expression is. It is infinite if none is known."""
    if isinstance(part, Accumulator):
        return 1
    name = part.name if isinstance(part, Apply) else ""
    if name in ("arith.extf", "arith.truncf", "math.tanh"):
        return _scale_of_product(part.args[0])
    if name in ("arith.mulf", "arith.divf"):
        scaled, factor = part.args[::-1] if name == "arith.mulf" and part.args[1].accumulates else part.args
        if isinstance(factor, Const) and factor.value:
            return _scale_of_product(scaled) * abs(factor.value) ** (1 if name == "arith.mulf" else -1)
    return math.inf
