"""Operators that make tensors from numbers."""

from stepwell.frontends.builder.constants import vector
from stepwell.frontends.builder.op import Array
from stepwell.frontends.onnx_dialect.lowering import Node, lowers


@lowers("Constant")
def constant(
    op: Node,
    *,
    value: Array | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
) -> Array:
    for one, several, dtype in ((value_int, value_ints, "i64"), (value_float, value_floats, "f32")):
        if one is not None:
            return vector(op, [one], dtype).reshape(())
        if several is not None:
            return vector(op, several, dtype)
    if not value:
        raise op.invalid("has no value")
    return value


@lowers("Shape")
def shape(op: Node, x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return vector(op, x.shape[start:end])


@lowers("Identity")
def identity(op: Node, x: Array) -> Array:
    return x
