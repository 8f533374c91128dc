"""Tell from indices alone when every score of a block is minus infinity."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from stepwell.ir import expr, poly
from stepwell.ir.expr import Apply, Const, Expr, Index
from stepwell.ir.poly import Atom, Size

Ranges: TypeAlias = Mapping[Atom, tuple[Size, Size]]  # the first and the last value of each loop
NEVER = expr.const(0, "i1")
_SMALL = 2**40  # constants below this cannot make an index wrap


def all_masked(score: Expr, ranges: Ranges) -> Expr:
    """A condition that is enough for that, if what is masked is finite."""
    if isinstance(score, Const):
        return expr.const(score.value == -math.inf, "i1")
    name, args = score.name if isinstance(score, Apply) else "", score.args
    if name == "arith.select":
        chosen, other = (all_masked(arg, ranges) for arg in args[1:])
        return (_always(args[0], True, ranges) & chosen) | (_always(args[0], False, ranges) & other)
    if name == "arith.addf":
        # Only beside what reads no memory but the scores: a NaN from anywhere else must still show.
        sides = (all_masked(a, ranges) for a, b in (args, args[::-1]) if not expr.loads([b]))
        return next((side for side in sides if side is not NEVER), NEVER)
    if name in ("arith.mulf", "arith.divf") and isinstance(args[1], Const) and 0 < args[1].value < math.inf:
        return all_masked(args[0], ranges)
    return all_masked(args[0], ranges) if name in ("arith.extf", "arith.truncf") else NEVER


def _always(condition: Expr, truth: bool, ranges: Ranges) -> Expr:
    if isinstance(condition, Const):
        return expr.const(bool(condition.value) == truth, "i1")
    if not isinstance(condition, Apply):
        return NEVER
    name, args = condition.name, condition.args
    if name in ("arith.andi", "arith.ori"):
        a, b = (_always(arg, truth, ranges) for arg in args)
        return a & b if (name == "arith.andi") == truth else a | b
    if name == "arith.xori" and isinstance(args[1], Const):
        return _always(args[0], truth != bool(args[1].value), ranges)
    if name != "arith.cmpi":
        return NEVER
    (relation, is_unsigned), (left, right) = expr.relation_of(condition), map(_as_index, args)
    if left is None or right is None or is_unsigned or relation in ("eq", "ne"):
        return NEVER
    margin = (right - left if relation[0] == "l" else left - right) + (
        relation[1] == "e"
    )  # it holds if this is positive
    return _always_positive(margin if truth else 1 - margin, ranges)


def _always_positive(index: Size, ranges: Ranges) -> Expr:
    least = index
    for loop in poly.loops_in(index):
        step = poly.coefficient(index, loop)
        if not isinstance(step, int):
            return NEVER
        least = poly.substitute(least, {loop: ranges[loop][step < 0]})
    return expr.before(0, least)


def _as_index(value: Expr) -> Size | None:
    if isinstance(value, Index):
        return value.value
    if isinstance(value, Const):
        return int(value.value) if abs(value.value) < _SMALL else None
    parts = [_as_index(arg) for arg in value.args]
    if not isinstance(value, Apply) or parts[0] is None or parts[-1] is None:
        return None
    if value.name == "arith.index_cast" and value.type != "index":
        return parts[0] if value.type in ("i64", "i32") else None  # no sequence has 2³¹ positions
    if value.name in ("arith.addi", "arith.subi") and value.type == "i64":
        return parts[0] + parts[-1] * (1 if value.name == "arith.addi" else -1)
    return None
