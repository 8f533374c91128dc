"""Operators that make tensors from numbers."""

from typing import Any

from stepwell.ir.loops.expr import is_float
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, Scalar, scalar
from stepwell.to_linalg.ops.lowering import lowers


@lowers("scalar_tensor")
def filled(op: Op, value: Operand, *options: Any) -> Array:
    return op.result(lambda _: scalar(value, op.dtype))


@lowers("full", "full_like", "fill.Scalar", "fill.Tensor")
def full(op: Op, shape: Any, value: Operand, *options: Any) -> Array:
    return filled(op, value)


@lowers("empty.memory_format", "empty_like", "empty_strided", "empty_permuted", "new_empty_strided")
@lowers("zeros", "zeros_like", "new_zeros", "_efficientzerotensor")
def zeros(op: Op, *options: Any) -> Array:
    return filled(op, 0)


@lowers("ones", "ones_like", "new_ones")
def ones(op: Op, *options: Any) -> Array:
    return filled(op, 1)


@lowers("arange.start_step")
def arange(op: Op, start: Scalar, end: Scalar, step: Scalar, *options: Any) -> Array:
    wide = "f64" if is_float(op.dtype) else "i64"
    return op.result(
        lambda i: dtypes.convert(scalar(start, wide) + scalar(i[0], wide) * scalar(step, wide), wide, op.dtype)
    )
