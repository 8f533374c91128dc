"""Conversions between element types."""

import math

from stepwell.ir.loops.expr import apply, byte_width, compare, is_float, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import pointwise
from stepwell.to_linalg.onnx.small_types import encode, expanded

# Opset 1 names a type by a string.
_NUMBERS = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64".split()


def _cast(op: Node, x: Array, dtype: str, saturate: int, round_mode: str) -> Array:
    if round_mode not in ("up", "down", "nearest"):
        raise op.invalid(f"has the rounding mode {round_mode!r}")
    x = expanded(op, x)
    if dtype not in dtypes.SMALL:
        return op.giving((x.shape, dtype)).finish(x)
    if op.opset < 24 and dtype.endswith("fnuz") and is_float(x.dtype):  # an infinity did not saturate to these yet
        x = pointwise(op, lambda value: select(compare("eq", abs(value), math.inf), math.nan, value), x)
    return op.map(x.shape, lambda index: encode(x.at(index), x.dtype, dtype, bool(saturate), round_mode), dtype)


@lowers("Cast")
def cast(op: Node, x: Array, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Array:
    if isinstance(to, str) and to not in _NUMBERS:
        raise op.invalid(f"casts to {to!r}, which is not a type")
    return _cast(op, x, op.element_type(_NUMBERS.index(to) + 1 if isinstance(to, str) else to), saturate, round_mode)


@lowers("CastLike")
def cast_like(op: Node, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return _cast(op, x, like.dtype, saturate, round_mode)


@lowers("BitCast")
def bit_cast(op: Node, x: Array, *, to: int) -> Array:
    dtype = op.element_type(to)
    old, new = dtypes.storage(x.dtype), dtypes.storage(dtype)
    if byte_width(old) != byte_width(new):
        raise op.invalid(f"casts {dtypes.NAMES[x.dtype]} to {dtypes.NAMES[dtype]}, which has another width")
    if old == new:
        return Array(x.tensor, x.shape, dtype)
    if "i1" in (old, new):
        return op.map(x.shape, lambda i: compare("ne", x.at(i), 0) if new == "i1" else x.at(i, "u8"), dtype)
    return op.map(x.shape, lambda index: apply("arith.bitcast", x.at(index), type=new), dtype)
