"""Floats of 8 bits or fewer, and integers of fewer. Each lies in the low bits of a byte, as `ml_dtypes` holds it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from stepwell.ir.loops.expr import Expr, apply, bit_width, compare, const, is_float, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op

# The operators that only move elements, or that convert them first. Any other would take the bytes for integers.
_OPERATORS = """
    BitCast Cast CastLike CenterCropPad Compress Concat Constant ConstantOfShape DepthToSpace DequantizeLinear Expand
    Flatten Gather GatherBlockQuantized GatherElements GatherND Identity If IsInf IsNaN Loop Pad QLinearMatMul
    QuantizeLinear Reshape ReverseSequence Scan Shape Size Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose
    Unsqueeze Where
""".split()


def refuse_small_types(op: Op, name: str, arrays: Iterable[object]) -> None:
    for x in arrays:
        if isinstance(x, Array) and x.dtype in dtypes.SMALL and name.rpartition(".")[2] not in _OPERATORS:
            raise op.unsupported(f"is not supported on {dtypes.NAMES[x.dtype]}")


@dataclass(frozen=True)
class _Float:
    """The format of a small float.

    The last three fields are codes without a sign. Codes above the largest number's are infinity and NaNs.
    """

    bits: int
    fraction: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def has_one_zero(self) -> bool:
        return self.nan == self.sign


_FLOATS = {
    "e4m3fn": _Float(8, 3, 7, 0x7E, 0x7F),
    "e4m3fnuz": _Float(8, 3, 8, 0x7F, 0x80),
    "e5m2": _Float(8, 2, 15, 0x7B, 0x7E, 0x7C),
    "e5m2fnuz": _Float(8, 2, 16, 0x7F, 0x80),
    "e2m1": _Float(4, 1, 1, 0x07),
    "e2m3": _Float(6, 3, 1, 0x1F),
    "e3m2": _Float(6, 2, 3, 0x1F),
}
_WIDE = {"f32": (23, 127), "f64": (52, 1023)}  # the bits of the fraction, and the bias
_E8M0_BIAS, _E8M0_NAN = 127, 255


def integer_limits(dtype: str) -> tuple[int, int] | None:
    """The lowest and the highest value of an integer type of any width, or None for a float."""
    if dtype[0] not in "iu":
        return None
    bits = int(dtype.lstrip("uint"))
    return (0, 2**bits - 1) if dtypes.is_unsigned(dtype) else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _shift(direction: str, value: Expr, amount: int) -> Expr:
    return apply(f"arith.{direction}", value, value.like(amount))


def _power_of_two(exponent: Expr) -> Expr:
    type = f"f{bit_width(exponent.type)}"
    fraction, bias = _WIDE[type]
    return apply("arith.bitcast", _shift("shli", exponent + bias, fraction), type=type)


def decode(byte: Expr, dtype: str) -> Expr:
    """The i32 or f32 that a byte stands for."""
    code = dtypes.convert(byte, "u8", "i32")
    if limits := integer_limits(dtype):
        low, high = limits
        return ((code - low) & (high - low)) + low
    if dtype == "e8m0":
        power = select(compare("eq", code, 0), 2.0**-_E8M0_BIAS, _power_of_two(code - _E8M0_BIAS))
        return select(compare("eq", code, _E8M0_NAN), math.nan, power)
    form = _FLOATS[dtype]
    magnitude = code & (form.sign - 1)
    exponent = apply("arith.maxsi", _shift("shrui", magnitude, form.fraction), code.like(1)) - 1
    steps = dtypes.convert(magnitude - _shift("shli", exponent, form.fraction), "i32", "f32")
    value = steps * _power_of_two(exponent + (1 - form.bias - form.fraction))
    value = select(
        compare("eq", code, form.sign) if form.has_one_zero else compare("gt", magnitude, form.largest), math.nan, value
    )
    if form.infinity:
        value = select(compare("eq", magnitude, form.infinity), math.inf, value)
    return select(compare("ne", code & form.sign, 0), -value, value)


def encode(value: Expr, source: str, dtype: str, saturate: bool = True, round_mode: str = "up") -> Expr:
    """The byte for a value of an ordinary type. An integer wraps, and a float rounds to the nearest even."""
    if limits := integer_limits(dtype):
        (low, high), byte = limits, dtypes.convert(value, source, "i8")
        if is_float(source):  # out of range, which ONNX leaves open, `ml_dtypes` gives 0
            real = dtypes.convert(value, source, dtypes.widened(source))
            byte = select(compare("gt", real, low - 1) & compare("lt", real, high + 1), byte, 0)
        return byte & (high - low)
    wide = "f32" if dtypes.widened(source) == "f32" and dtype != "e8m0" else "f64"
    value = dtypes.convert(value, source, wide)
    code = _exponent(value, saturate, round_mode) if dtype == "e8m0" else _round(value, _FLOATS[dtype], saturate)
    return dtypes.convert(code, code.type, "i8")


def _bits(value: Expr) -> Expr:
    return apply("arith.bitcast", value, type=f"i{bit_width(value.type)}")


def _round(value: Expr, form: _Float, saturate: bool) -> Expr:
    fraction, bias = _WIDE[value.type]
    beyond = 2.0**17  # every format's largest number
    size = select(compare("lt", abs(value), beyond), abs(value), beyond)
    least = 1 - form.bias
    exponent = _shift("shrui", _bits(size), fraction) - bias
    exponent = apply("arith.maxsi", exponent, exponent.like(least))
    steps = apply("math.roundeven", size * _power_of_two(form.fraction - exponent))
    code = _shift("shli", exponent - least, form.fraction) + apply("arith.fptosi", steps, type=exponent.type)
    overflow = form.largest if saturate else form.infinity or form.nan or form.largest
    code = select(dtypes.is_nan(value), form.nan or 0, select(compare("gt", code, form.largest), overflow, code))
    is_negative = compare("lt", _bits(value), 0) & (compare("ne", code, 0) if form.has_one_zero else const(1, "i1"))
    return select(is_negative, code | form.sign, code)


def _exponent(value: Expr, saturate: bool, round_mode: str) -> Expr:
    fraction, bias = _WIDE[value.type]
    carry = {"up": (1 << fraction) - 1, "nearest": 1 << (fraction - 1), "down": 0}[round_mode]
    code = _shift("shrui", _bits(abs(value)) + carry, fraction) + (_E8M0_BIAS - bias)
    code = select(compare("ge", code, _E8M0_NAN), _E8M0_NAN - saturate, code)
    code = select(compare("lt", code, 0), 0 if saturate else _E8M0_NAN, code)
    return select(dtypes.is_nan(value), _E8M0_NAN, code)


def expanded(op: Op, x: Array) -> Array:
    """An array of a small type as i32 or f32. Any other array is returned as it is."""
    return op.map(x.shape, lambda index: decode(x.at(index), x.dtype)) if x.dtype in dtypes.SMALL else x
