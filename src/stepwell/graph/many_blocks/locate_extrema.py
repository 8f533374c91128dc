"""Find the position of an extremum by two plain reductions, which many threads and blocks can share.

%best, %where = argmax(%x[k])        %best = max over k of %x[k]
                                     %where = min over k of (k if %x[k] == %best or %x[k] is NaN)

The first of equal values wins, and the first NaN beats every number. Front ends spell that rule in several ways, so it
is recognised by what it does to a few values.
"""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from stepwell.graph.many_blocks.parts import longest
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Index, Number, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise

LEAST_DEPTH = 32  # fewer candidates take one thread less time than a second pass does
_LOGIC: dict[str, Callable[..., Any]] = {
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
}


def locate_extrema(function: Function) -> None:
    users, returned = function.users(), function.returned()
    nodes: list[Node] = []
    for node in function.nodes:
        # A maximum may differ from the first of the largest values in the sign of a zero, so that must go unread.
        is_unread = len(node.results) == 2 and not users[node.results[0]] and node.results[0] not in returned
        nodes += (is_unread and isinstance(node, Generic) and _as_two_reductions(node)) or [node]
    function.nodes = nodes


def _as_two_reductions(node: Generic) -> list[Generic]:
    """The reductions that replace one which finds the first extremum, or nothing for any other operation."""
    window = node.sizes[node.parallel :]
    if longest(poly.product(window)) < LEAST_DEPTH or not all(expr.is_op(e, "arith.select") for e in node.body):
        return []
    value, position = (next((arg for arg in e.args[1:] if not arg.accumulates), None) for e in node.body)
    counted = poly.linearize(poly.counters(len(window), node.parallel), window)
    if not value or not position or not _counts(position, counted) or node.init[1] is not position.like(0):
        return []
    best = Accumulator(0, value.type)
    extrema = (Apply(f"arith.{name}", value.type, (best, value), ()) for name in _extrema_of(value.type))
    extremum = next((e for e in extrema if idioms.identity(e) is node.init[0]), None)
    if not extremum or not _keeps_the_first(node, extremum, position):
        return []
    first = Generic(node.sizes, node.parallel, node.results[:1], (extremum,), node.init[:1], node.location)
    is_best = expr.compare("eq", value, View(node.results[0], node.shape).at(poly.counters(node.parallel)))
    if expr.is_float(value.type):
        is_best |= expr.compare("ne", value, value)
    beyond = position.like(2 ** (expr.bit_width(position.type) - 1) - 1)
    earliest = expr.apply("arith.minsi", Accumulator(0, position.type), expr.select(is_best, position, beyond))
    found = View(Tensor(position.type, node.shape), node.shape)
    second = Generic(node.sizes, node.parallel, (found.tensor,), (earliest,), (beyond,), node.location)
    where = expr.select(expr.before(0, poly.product(window)), found.at(poly.counters(node.parallel)), 0)
    return [first, second, elementwise(node.shape, where, node.location, node.results[1])]


def _counts(position: Expr, counted: poly.Size) -> bool:
    """Whether an expression is a given index, as an integer of at least 32 bits."""
    while expr.is_op(position, "arith.index_cast", "arith.trunci") and expr.bit_width(position.type) >= 32:
        (position,) = position.args
    return position is Index(counted)


def _extrema_of(type: str) -> tuple[str, ...]:
    if expr.is_float(type):
        return "maximumf", "minimumf"
    return ("ori", "andi") if type == "i1" else ("maxsi", "minsi", "maxui", "minui")


def _keeps_the_first(node: Generic, extremum: Apply, position: Expr) -> bool:
    """Whether a step takes a later candidate exactly if it is better, for each way in which two values can compare."""
    (best, value), name = extremum.args, extremum.name.removeprefix("arith.")
    samples: list[Number] = [0, 1] if value.type == "i1" else [-2, -1, 0, 1]
    samples += [math.nan] * expr.is_float(value.type)
    beats = operator.gt if name.startswith(("max", "or")) else operator.lt
    for old, new in itertools.product(samples, repeat=2):
        is_better = beats(*(_unsigned(n) if name.endswith("ui") else n for n in (new, old)))
        is_better |= math.isnan(new) and not math.isnan(old)
        given = {best: old, value: new, Accumulator(1, position.type): 0, position: 1}
        try:
            kept, where = (_evaluate(part, given) for part in node.body)
        except _Unknown:
            return False
        if (repr(kept), where) != (repr(new if is_better else old), int(is_better)):
            return False
    return True


class _Unknown(Exception):
    """An expression does more than compare the given values and choose among them."""


def _unsigned(number: Number) -> Number:
    return number % 4


def _evaluate(part: Expr, given: Mapping[Expr, Number]) -> Number:
    if part in given:
        return given[part]
    if isinstance(part, Const) and part.type == "i1":
        return part.value
    if not isinstance(part, Apply):
        raise _Unknown
    args = [_evaluate(arg, given) for arg in part.args]
    if part.name == "arith.select":
        return args[1] if args[0] else args[2]
    if part.name in _LOGIC and part.type == "i1":
        return int(_LOGIC[part.name](*args))
    relation, is_unsigned = expr.relation_of(part) if part.name in ("arith.cmpf", "arith.cmpi") else ("", False)
    if not relation:
        raise _Unknown
    if part.args[0].type == "i1" and not is_unsigned:
        args = [-arg for arg in args]  # as a signed number, true is -1
    return int(getattr(operator, relation)(*(map(_unsigned, args) if is_unsigned else args)))
