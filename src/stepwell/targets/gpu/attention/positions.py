"""Settle a mask that compares positions for a whole range of queries or keys at once, from the range's two ends."""

import functools
import operator
from collections.abc import Mapping

from stepwell.ir.analysis.polynomials import as_polynomial
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, is_op
from stepwell.ir.loops.poly import Atom, Size

_ALWAYS = expr.const(1, "i1")
_LEAST_BIAS = -1000  # a constant below this is taken for a mask, as the least f16 is


def throughout(condition: Expr, loop: Atom, first: Size, last: Size, holds: bool = True) -> Expr | None:
    """A test without a loop, which shows that a condition holds, or else that it fails, for a whole range of the loop.

    It is None unless the condition is made of comparisons that change at most once along the loop.
    """
    wanted = condition if holds else ~condition
    if loop not in condition.loops:
        return wanted
    if is_op(condition, "arith.xori") and condition.args[1] is _ALWAYS:
        return throughout(condition.args[0], loop, first, last, not holds)
    if is_op(condition, "arith.andi", "arith.ori"):
        a, b = (throughout(arg, loop, first, last, holds) for arg in condition.args)
        return a and b and (a & b if is_op(condition, "arith.andi") == holds else a | b)
    if not isinstance(condition, Apply) or condition.name != "arith.cmpi":
        return None
    relation, is_unsigned = expr.relation_of(condition)
    if is_unsigned or relation in ("eq", "ne") or not all(_is_affine(arg, loop) for arg in condition.args):
        return None
    return expr.substitute([wanted], {loop: first})[0] & expr.substitute([wanted], {loop: last})[0]


def _is_affine(value: Expr, loop: Atom) -> bool:
    """Whether an integer changes evenly along a loop, if at all."""
    if loop not in value.loops:
        return True
    index = as_polynomial(value)
    return index is not None and poly.coefficient(index, loop) is not None


def without_masks(score: Expr, box: Mapping[Atom, tuple[Size, Size]]) -> tuple[Expr, Expr]:
    """A score without the masks that compare positions, and a test that none of those acts within a box.

    The box has the first and the last value of some loops.
    """
    tests = [_ALWAYS]

    def rule(part: Expr) -> Expr:
        if not is_op(part, "arith.select") or part.args[0].accumulates or part.args[0].loops.isdisjoint(box):
            return part
        condition, *branches = part.args
        hides = [isinstance(branch, Const) and branch.value < _LEAST_BIAS for branch in branches]
        test = (~condition if hides[0] else condition) if any(hides) else None
        for loop, (first, last) in box.items():
            test = test and throughout(test, loop, first, last)
        if test is None:
            return part
        tests.append(test)
        return branches[hides[0]]

    (plain,) = expr.rewrite([score], rule)
    return plain, functools.reduce(operator.and_, tests)
