"""Dequantizing GGUF's formats of 32 elements to a block."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.small_types import decode

_ELEMENTS = 32
_UNEVEN_STEPS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # IQ4_NL's codebook


@dataclass(frozen=True)
class _Element:
    """One element's view of its block. Each method takes the offset of a field, in bytes."""

    blocks: Array
    block: Size
    half: Size
    position: Size  # in that half

    def byte(self, offset: Size) -> Expr:
        return self.blocks.at((self.block, offset), "i32")

    def float16(self, offset: int) -> Expr:
        bits = dtypes.convert(self.byte(offset) + self.byte(offset + 1) * 256, "i32", "i16")
        return dtypes.convert(apply("arith.bitcast", bits, type="f16"), "f16", "f32")

    def four_bits(self, offset: int) -> Expr:
        return apply("arith.shrui", self.byte(offset + self.position), scalar(self.half * 4, "i32")) & 15

    def five_bits(self, offset: int) -> Expr:
        """The element's five-bit code. The top bits of all the block's elements come before their other bits."""
        tops = self.byte(offset + self.half * 2 + self.position // 8)
        return self.four_bits(offset + 4) + (apply("arith.shrui", tops, scalar(self.position % 8, "i32")) & 1) * 16

    def eight_bits(self, offset: int) -> Expr:
        return (self.byte(offset + self.half * 16 + self.position) ^ 128) - 128


def _real(value: Expr) -> Expr:
    return dtypes.convert(value, "i32", "f32")


def _uneven(element: _Element) -> Expr:
    code, step = element.four_bits(2), scalar(0, "f32")
    for number, value in enumerate(_UNEVEN_STEPS):
        step = select(compare("eq", code, number), value, step)
    return element.float16(0) * step


def _microscaled(element: _Element) -> Expr:
    exponent, code = element.byte(0), dtypes.convert(element.four_bits(1), "i32", "i8")
    value = decode(code, "e2m1")
    # Unlike in float8e8m0, the largest exponent is a number, and there is no negative zero.
    is_largest = compare("eq", exponent, 255)
    scale = decode(dtypes.convert(select(is_largest, 254, exponent), "i32", "i8"), "e8m0")
    return (select(is_largest, value * 2, value) + 0) * scale


# For each format: the bytes in a block, and the function that gives an element's value.
_FORMATS: dict[str, tuple[int, Callable[[_Element], Expr]]] = {
    "gguf:q4_0": (18, lambda e: e.float16(0) * _real(e.four_bits(2) - 8)),
    "gguf:q4_1": (20, lambda e: e.float16(0) * _real(e.four_bits(4)) + e.float16(2)),
    "gguf:q5_0": (22, lambda e: e.float16(0) * _real(e.five_bits(2) - 16)),
    "gguf:q5_1": (24, lambda e: e.float16(0) * _real(e.five_bits(4)) + e.float16(2)),
    "gguf:q8_0": (34, lambda e: e.float16(0) * _real(e.eight_bits(2))),
    "gguf:q8_1": (36, lambda e: e.float16(0) * _real(e.eight_bits(4))),
    "gguf:iq4_nl": (18, _uneven),
    "gguf:mxfp4": (17, _microscaled),
}


@lowers("DequantizePacked")
def dequantize_blocks(op: Node, x: Array, *, format: str, shape: list[int], output_dtype: int = 1) -> Array:
    if format not in _FORMATS:
        raise op.unsupported(f"has the format {format}, and those supported are {', '.join(_FORMATS)}")
    dtype = op.element_type(output_dtype)
    if (x.rank, x.dtype) != (1, "u8") or not is_float(dtype):
        raise op.invalid("must take a vector of bytes, and give floats")
    if not shape or min(shape) < 0 or shape[-1] % _ELEMENTS:
        raise op.invalid(f"has the shape {shape}, which is not made of blocks of {_ELEMENTS}")
    (size, formula), count = _FORMATS[format], math.prod(shape) // _ELEMENTS
    op.same_size([x.shape[0], count * size], "numbers of bytes given and needed")

    def value(index: Shape) -> Expr:
        return formula(_Element(x.reshape((count, size)), *index))

    return op.giving(((count, 2, _ELEMENTS // 2), dtype)).result(value).reshape(shape)
