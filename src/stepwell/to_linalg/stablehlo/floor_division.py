"""Recognise the functions by which JAX divides open sizes, so that a quotient stays one plain expression of them.

StableHLO rounds toward zero, and JAX corrects that with signs and selects, which would hide that two sizes are equal.
"""

from collections.abc import Sequence
from typing import Any

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Accumulator, Expr, compare, select
from stepwell.to_linalg.builder.constants import known
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.stablehlo.lowering import Node
from stepwell.to_linalg.stablehlo.pointwise import divide, sign


def may_divide(callee: str, operands: Sequence[Any]) -> bool:
    """Whether a call may be JAX's division of two sizes.

    The name only spares other functions a look at their bodies.
    """
    are_sizes = all(isinstance(x, Array) and not x.rank and x.dtype in ("i32", "i64") for x in operands)
    return callee.startswith(("floor_divide", "remainder")) and are_sizes and len(operands) >= 2


def divided(op: Node, *operands: Array) -> list[Array] | None:
    """The result of a call whose operands are sizes and whose body is one of the two formulas, or else None."""
    *_, a, b = operands  # JAX hands every function the symbols first
    dividend, divisor = known(op, a), known(op, b)
    if not (dividend and divisor and poly.at_most(1, divisor[0]) and a.dtype == b.dtype):
        return None
    *symbols, x, y = (Accumulator(number, operand.dtype) for number, operand in enumerate(operands))
    try:
        body = op.on_scalars(*(operand.dtype for operand in operands))(*symbols, x, y)
    except UnsupportedError:
        return None
    for formula, size in zip((_quotient(x, y), _remainder(x, y)), poly.divide(dividend[0], divisor[0])):
        if body == (formula,) and op.results[0][1] == a.dtype and not op.declared[0]:
            return [op.map((), lambda _: scalar(size, a.dtype))]
    return None


def _quotient(x: Expr, y: Expr) -> Expr:
    quotient, rest = divide(False, x.type, x, y), divide(True, x.type, x, y)
    return select(compare("ne", sign(x), sign(y)) & compare("ne", rest, 0), quotient - 1, quotient)


def _remainder(x: Expr, y: Expr) -> Expr:
    y = select(compare("eq", y, 0), 1, y)
    rest = divide(True, x.type, x, y)
    differs = compare("ne", compare("lt", rest, 0), compare("lt", y, 0))
    return select(differs & compare("ne", rest, 0), rest + y, rest)
