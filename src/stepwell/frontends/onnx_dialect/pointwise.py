"""Elementwise operators."""

import operator
from collections.abc import Callable

from stepwell.frontends.builder import dtypes
from stepwell.frontends.builder.op import Array, element
from stepwell.frontends.onnx_dialect.lowering import Node, broadcast, common_shape, lowers
from stepwell.ir.expr import Expr


def pointwise(op: Node, function: Callable[..., Expr], *operands: Array, dtype: str | None = None) -> Array:
    """Apply a function to broadcast operands, with half-precision ones widened. `dtype` is the first's by default."""
    shape = common_shape(op, *(x.shape for x in operands))
    spread = [broadcast(op, x, shape) for x in operands]
    return op.giving((shape, dtype or operands[0].dtype)).result(
        lambda index: function(*(element(x, index, dtypes.widened(x.dtype)) for x in spread))
    )


def _register(name: str, function: Callable[..., Expr]) -> None:
    lowers(name)(lambda op, *operands: pointwise(op, function, *operands))


_register("Add", operator.add)
_register("Sub", operator.sub)
_register("Mul", operator.mul)
