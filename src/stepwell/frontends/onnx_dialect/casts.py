"""Conversions between element types."""

from stepwell.frontends.builder import dtypes
from stepwell.frontends.builder.op import Array
from stepwell.frontends.onnx_dialect.lowering import DTYPES, Node, lowers
from stepwell.ir.expr import apply, byte_width, compare

# Opset 1 names a type by a string.
_NUMBERS = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64".split()


def dtype_named(op: Node, to: int | str) -> str:
    number = _NUMBERS.index(to) + 1 if to in _NUMBERS else to
    if number not in DTYPES:
        raise op.unsupported(f"gives {'strings' if number == 8 else f'the type {to}'}, which is not supported")
    return DTYPES[int(number)]


def _cast(op: Node, x: Array, dtype: str, saturate: int, round_mode: str) -> Array:
    return op.giving((x.shape, dtype)).finish(x)


@lowers("Cast")
def cast(op: Node, x: Array, *, to: int | str, saturate: int = 1, round_mode: str = "up") -> Array:
    return _cast(op, x, dtype_named(op, to), saturate, round_mode)


@lowers("CastLike")
def cast_like(op: Node, x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return _cast(op, x, like.dtype, saturate, round_mode)


@lowers("BitCast")
def bit_cast(op: Node, x: Array, *, to: int) -> Array:
    dtype = dtype_named(op, to)
    old, new = dtypes.storage(x.dtype), dtypes.storage(dtype)
    if byte_width(old) != byte_width(new):
        raise op.invalid(f"casts {dtypes.NAMES[x.dtype]} to {dtypes.NAMES[dtype]}, which has another width")
    if old == new:
        return Array(x.tensor, x.shape, dtype)
    if "i1" in (old, new):
        return op.map(x.shape, lambda i: compare("ne", x.at(i), 0) if new == "i1" else x.at(i, "u8"), dtype)
    return op.map(x.shape, lambda index: apply("arith.bitcast", x.at(index), type=new), dtype)
