"""Constants, positions and sizes."""

from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import expr, poly
from stepwell.to_linalg.builder import constants
from stepwell.to_linalg.builder.dense import elements
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.builder.resources import resource_bytes
from stepwell.to_linalg.stablehlo.lowering import Node, lowers


@lowers("constant", "arith.constant")
def constant(op: Node, *, value: Any) -> Array:
    data = elements(value) if isinstance(value, ir.DenseElementsAttr) else resource_bytes(op, value)
    return constants.constant(op, data, value.type.shape, op.dtype)


@lowers("constant_like")
def constant_like(op: Node, x: Array, *, value: Any) -> Array:
    return op.map(x.shape, lambda _: scalar(value.value, op.dtype), op.dtype)


@lowers("iota", "dynamic_iota")
def iota(op: Node, shape: Array | None = None, *, iota_dimension: int) -> Array:
    return op.map(op.result_shape(shape), lambda index: scalar(index[iota_dimension], op.dtype), op.dtype)


@lowers("set_dimension_size")
def set_dimension_size(op: Node, x: Array, size: Array, *, dimension: int) -> Array:
    """Accept only the size that a dimension already has, which is what TensorFlow's `top_k` sets."""
    if op.scope.evaluator.values(size.tensor) != [x.shape[dimension]]:
        raise op.unsupported("gives a size that depends on data, which is not supported")
    return x


@lowers("get_dimension_size")
def get_dimension_size(op: Node, x: Array, *, dimension: int) -> Array:
    if poly.interval(x.shape[dimension])[1] >= 2**31:
        op.require(expr.before(x.shape[dimension], 2**31))
    return op.map((), lambda _: scalar(x.shape[dimension], op.dtype))


@lowers("shape.shape_of")
def shape_of(op: Node, x: Array) -> Array:
    """An array's shape as a vector. Upstream's expansions of CHLO make their constants with it."""
    return constants.vector(op, x.shape)
