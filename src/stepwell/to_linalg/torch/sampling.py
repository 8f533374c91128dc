"""PyTorch's three basic random operators, in terms of which its front end writes the others."""

from typing import Any

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import apply
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.random_bits import PRECISION, Draws, draws_from, fraction, standard_normal, start_from_key

RANDOM_OPERATORS = ("aten.rand", "aten.randn", "aten.randint.low")


def _draws(op: Op) -> Draws:
    op.scope.draws.append(op.where)
    return draws_from(op, start_from_key(op, len(op.scope.draws)), op.shape)


@lowers("rand")
def uniform(op: Op, *options: Any) -> Array:
    draws = _draws(op)
    return op.result(lambda index: fraction(draws(index), PRECISION[op.dtype], op.compute))


@lowers("randn")
def normal(op: Op, *options: Any) -> Array:
    draws = _draws(op)
    return op.result(lambda index: standard_normal(draws(index), op.compute))


@lowers("randint.low")
def integers(op: Op, low: Size, high: Size, *options: Any) -> Array:
    op.require(expr.before(low, high))
    draws, first = _draws(op), scalar(low, "i64")
    count = scalar(high, "i64") - first
    return op.result(lambda index: dtypes.convert(first + apply("arith.remui", draws(index), count), "i64", op.dtype))
