"""The operators of `quantized_decomposed` that quantize and dequantize, which PyTorch 2 export quantization writes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, dtype_of, element, scalar
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.pointwise import common_dtype, to_dtype
from stepwell.to_linalg.ops.quantization import clamped_code, dequantized, is_narrow

_BYTES = ("i8", "u8")


def _named(*names: str) -> list[str]:
    return [f"quantized_decomposed.{name}" for name in names]


@dataclass(frozen=True)
class _Parameters:
    """Scales and zero points, with the function from an element's index to the index of its own among them."""

    scale: Operand
    zero: Operand | None
    place: Callable[[Shape], Shape] = lambda index: index


def _reshaped(op: Op, name: str, part: Any, shape: Shape) -> Any:
    """Scales or zero points in the shape in which they are read. A number, or None, is returned as it is."""
    if not isinstance(part, Array):
        return part
    op.require_equal(name, poly.product(part.shape), poly.product(shape))
    return part.reshape(shape)


def _in_shape(op: Op, scale: Operand, zero: Operand | None, shape: Shape) -> tuple[Operand, Operand | None]:
    return _reshaped(op, "scales", scale, shape), _reshaped(op, "zero points", zero, shape)


def _is_single(part: Operand | None) -> bool:
    return not isinstance(part, Array) or poly.product(part.shape) == 1


def _per_channel(op: Op, x: Array, scales: Array, zeros: Array | None, axis: int) -> _Parameters:
    if not -x.rank <= axis < x.rank:
        raise op.invalid(f"has axis {axis}, which is out of range for rank {x.rank}")
    dim = x.axis(axis)
    count = 1 if _is_single(scales) else x.shape[dim]
    return _Parameters(*_in_shape(op, scales, zeros, (count,)), lambda index: (index[dim],))


def _per_token(op: Op, x: Array, scales: Array, zeros: Array) -> _Parameters:
    """Parameters that are broadcast to the tensor, as PyTorch does whether or not that gives each token its own."""
    for name, part in (("scales", scales), ("zero points", zeros)):
        sizes = [pair for pair in zip(part.shape[::-1], x.shape[::-1]) if pair[0] != 1]
        if part.rank > x.rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes):
            raise op.invalid(f"has {name} of shape {list(part.shape)} for an input of shape {list(x.shape)}")
    return _Parameters(scales, zeros)


def _per_group(op: Op, x: Array, scales: Array, zeros: Array | None, group_size: Size) -> _Parameters:
    rows, length = x.shape
    if scales.shape[-1:] == (1,) and poly.at_most(length, group_size):  # a row that is shorter than a group is one
        return _Parameters(*_in_shape(op, scales, zeros, (1 if _is_single(scales) else rows, 1)))
    shapes = ((1, 1) if _is_single(part) else (rows, length // group_size) for part in (scales, zeros))
    scale, zero = (_reshaped(op, *given) for given in zip(("scales", "zero points"), (scales, zeros), shapes))
    return _Parameters(scale, zero, lambda index: (index[0], index[1] // group_size))


def _quantize(op: Op, x: Array, given: _Parameters, low: Operand, high: Operand, rounds_last: bool = False) -> Array:
    """Quantize with PyTorch's roundings: it multiplies by the reciprocal of the scale, and does not divide.

    The operators for tokens and for groups have `rounds_last`. They add the zero point before they round, and leave
    16-bit floats as narrow as they are.
    """
    scale, zero = given.scale, given.zero or 0
    if not is_float(x.dtype) or op.dtype not in (*_BYTES, "i16", "i32"):
        raise op.unsupported(f"cannot quantize {dtypes.NAMES[x.dtype]} to {dtypes.NAMES[op.dtype]}")
    least, most = dtypes.limits(op.dtype)
    if isinstance(low, int) and isinstance(high, int) and not least <= low <= high <= most:
        raise op.invalid(f"has codes from {low} to {high}, which {dtypes.NAMES[op.dtype]} cannot hold")
    real = x if rounds_last else Array(x.tensor, x.shape, dtypes.widened(x.dtype))  # for its type alone
    # PyTorch reads the scale of a whole tensor as a Python float.
    is_number = not isinstance(scale, Array) or not (scale.rank or rounds_last)
    inverse_type = dtype_of(scale) if is_float(dtype_of(scale)) and not is_number else "f64"
    product_type, sum_type = common_dtype(real, scale), common_dtype(real, scale, zero)

    def code(index: Shape) -> Expr:
        place, type = given.place(index), dtypes.widened(sum_type)
        inverse = _rounded(1 / element(scale, place, dtypes.widened(inverse_type)), inverse_type)
        wide = dtypes.widened(product_type)
        steps = _rounded(x.at(index, wide) * dtypes.convert(inverse, inverse.type, wide), product_type)
        steps, offset = dtypes.convert(steps, wide, type), element(zero, place, type)
        if rounds_last:
            whole = apply("math.roundeven", _rounded(steps + offset, sum_type))
        else:
            whole = apply("math.roundeven", steps) + offset
        integer = "i64" if op.dtype == "i32" else "i32"  # in f32, the largest i32 rounds to one that is out of range
        return dtypes.convert(clamped_code(whole, scalar(low, type), scalar(high, type), integer), integer, op.dtype)

    return op.result(code)


def _rounded(value: Expr, dtype: str) -> Expr:
    return dtypes.convert(dtypes.convert(value, value.type, dtype), dtype, value.type)


def _as_bytes(op: Op, zero: Operand | None, dtype: str) -> Operand | None:
    """Zero points in the type of their codes if those are bytes, which a product needs to be one of integers.

    PyTorch stores them in 32 or 64 bits, so a check makes sure that they fit.
    """
    if dtype not in _BYTES or not isinstance(zero, Array) or is_float(zero.dtype) or zero.dtype in _BYTES:
        return zero
    low, high = dtypes.limits(dtype)
    op.check(
        zero.shape,
        lambda index: compare("ge", zero.at(index, "i64"), low) & compare("le", zero.at(index, "i64"), high),
        "RuntimeError",
        f"a zero point is out of the range of {dtypes.NAMES[dtype]}",
    )
    return op.map(zero.shape, lambda index: zero.at(index, dtype), dtype)


def _dequantize(op: Op, x: Array, given: _Parameters, low: Operand, high: Operand) -> Array:
    """Dequantize in f32, unless the result is wider. Codes of 4 bits or fewer are clamped, which shows their range."""
    if not is_float(op.dtype):
        raise op.unsupported(f"cannot dequantize to {dtypes.NAMES[op.dtype]}")
    zero = _as_bytes(op, given.zero, x.dtype)
    type = op.compute if is_float(x.dtype) else "i32" if x.dtype in _BYTES else "i64"
    zero_type = op.compute if zero is not None and is_float(dtype_of(zero)) else type

    def value(index: Shape) -> Expr:
        code, place = x.at(index, type), given.place(index)
        if is_narrow(low, high):
            code = dtypes.extremum("max", code, scalar(low, type), type)
            code = dtypes.extremum("min", code, scalar(high, type), type)
        offset = None if zero is None else element(zero, place, zero_type)
        return dequantized(code, offset, element(given.scale, place, op.compute))

    return op.result(value)


@lowers(*_named("quantize_per_tensor", "quantize_per_tensor.tensor", "quantize_per_tensor.tensor2"))
def quantize_per_tensor(
    op: Op, x: Array, scale: Operand, zero: Operand, low: Operand, high: Operand, dtype: int
) -> Array:
    low, high = (_reshaped(op, "values for a limit", limit, ()) for limit in (low, high))
    return _quantize(op, x, _Parameters(*_in_shape(op, scale, zero, ())), low, high)


@lowers(*_named("dequantize_per_tensor", "dequantize_per_tensor.tensor", "dequantize_per_tensor.tensor2"))
def dequantize_per_tensor(
    op: Op, x: Array, scale: Operand, zero: Operand, low: Operand, high: Operand, *types: int | None
) -> Array:
    return _dequantize(op, x, _Parameters(*_in_shape(op, scale, zero, ())), low, high)


@lowers(*_named("quantize_per_channel"))
def quantize_per_channel(
    op: Op, x: Array, scales: Array, zeros: Array, axis: int, low: int, high: int, dtype: int
) -> Array:
    return _quantize(op, x, _per_channel(op, x, scales, zeros, axis), low, high)


@lowers(*_named("dequantize_per_channel"))
def dequantize_per_channel(
    op: Op, x: Array, scales: Array, zeros: Array | None, axis: int, low: int, high: int, *types: int | None
) -> Array:
    return _dequantize(op, x, _per_channel(op, x, scales, zeros, axis), low, high)


@lowers(*_named("quantize_per_token"))
def quantize_per_token(op: Op, x: Array, scales: Array, zeros: Array, low: int, high: int, dtype: int) -> Array:
    return _quantize(op, x, _per_token(op, x, scales, zeros), low, high, rounds_last=True)


@lowers(*_named("dequantize_per_token"))
def dequantize_per_token(op: Op, x: Array, scales: Array, zeros: Array, low: int, high: int, *types: int) -> Array:
    return _dequantize(op, x, _per_token(op, x, scales, zeros), low, high)


@lowers(*_named("quantize_per_channel_group"))
def quantize_per_group(
    op: Op, x: Array, scales: Array, zeros: Array, low: int, high: int, dtype: int, group_size: Size
) -> Array:
    return _quantize(op, x, _per_group(op, x, scales, zeros, group_size), low, high, rounds_last=True)


@lowers(*_named("dequantize_per_channel_group"))
def dequantize_per_group(
    op: Op, x: Array, scales: Array, zeros: Array | None, low: int, high: int, dtype: int, group_size: Size, result: int
) -> Array:
    return _dequantize(op, x, _per_group(op, x, scales, zeros, group_size), low, high)


lowers(*_named("convert_element_type.no_fuse"))(to_dtype)
