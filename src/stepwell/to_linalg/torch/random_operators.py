"""PyTorch's three basic random operators, in terms of which its front end writes the others."""

from typing import Any

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import apply
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.random_bits import PRECISION, Draws, draws_from, fraction, standard_normal, start_from_key

RANDOM_OPERATORS = ("aten.rand", "aten.randn", "aten.randint.low")


def _draws(op: Op) -> Draws:
    op.scope.random_operators += 1
    return draws_from(op, start_from_key(op, op.scope.random_operators), op.shape)


def _draws_for_floats(op: Op) -> Draws:
    if not expr.is_float(op.dtype):
        raise op.invalid(f"draws floats, and cannot give {dtypes.NAMES[op.dtype]}")
    return _draws(op)


@lowers("rand")
def uniform(op: Op, *options: Any) -> Array:
    draws = _draws_for_floats(op)
    return op.result(lambda index: fraction(draws(index), PRECISION[op.dtype], op.compute))


@lowers("randn")
def normal(op: Op, *options: Any) -> Array:
    draws = _draws_for_floats(op)
    return op.result(lambda index: standard_normal(draws(index), op.compute))


@lowers("randint.low")
def integers(op: Op, low: Size, high: Size, *options: Any) -> Array:
    expect(op, expr.before(low, high), "needs a lower bound that is below its upper bound")
    if op.dtype != "i64" and not expr.is_float(op.dtype):
        least, most = map(int, dtypes.limits(op.dtype))
        fits = expr.before(least - 1, low) & expr.before(high, most + 2)
        expect(op, fits, f"has bounds beyond those of {dtypes.NAMES[op.dtype]}")
    draws, first = _draws(op), scalar(low, "i64")
    count = scalar(high, "i64") - first
    return op.result(lambda index: dtypes.convert(first + apply("arith.remui", draws(index), count), "i64", op.dtype))
