"""Words, which are integers that each hold a few narrow operands of a product, and their dot products."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Expr, Index, apply
from stepwell.ir.loops.function import DOT, DOTS
from stepwell.ir.loops.poly import Size

# Times this, a float has grown by 0.35 to 0.71 of a bf16's last place, so cutting off its low bits then rounds it.
_NUDGE = 1 + 181 / 2**16


class Operands(NamedTuple):
    """The types in a product. One that is widened as unsigned is written "u8"."""

    lhs: str
    rhs: str
    total: str
    depth: int = 1  # how many terms of each sum one step adds


BF16 = Operands("bf16", "bf16", "f32", 2)
# The products whose operands the graph passes can pack into words.
PACKED = [
    Operands("i16", "i8", "i32", 2),
    Operands("i16", "i16", "i32", 2),
    Operands("u8", "i8", "i32", 4),
    Operands("i8", "u8", "i32", 4),
    Operands("i8", "i8", "i32", 4),
    BF16,
]
LEAST_SPEED = 1.5  # as a multiple of f32's, to pay for rounding the operands, and for doing without Winograd


class ProductShape(NamedTuple):
    """The sizes that decide how fast a multiplier is for a product. Open ones are estimates."""

    rows: int
    line: int  # how many of the rows lie at equal distances, such as one line of an image
    depth: int  # in words
    run: int  # the words in the innermost loop, or 0 if that is open


class DotPlan(NamedTuple):
    """How a processor would multiply a product of words."""

    speed: float  # as a multiple of the same product's in f32
    panel: int | None  # the columns to pack side by side, if the multiplier decides that


def signless(type: str) -> str:
    return type.replace("u", "i")


def part_bits(type: str) -> int:
    return expr.bit_width(signless(type))


def dot(types: Operands, a: Expr, b: Expr) -> Expr:
    """The sum of the products of two words' parts. The right parts' type is stated only if it is not the usual one."""
    is_usual = types.rhs == usual_types(types.lhs, b.type).rhs
    attributes = ("left", f'"{types.lhs}"'), *([] if is_usual else [("right", f'"{types.rhs}"')])
    return Apply(DOT, types.total, (a, b), attributes)


def dot_types(product: Apply) -> Operands:
    """The types that `dot` was given."""
    stated = {name: text.strip('"') for name, text in product.attributes}
    usual = usual_types(stated["left"], product.args[1].type)
    return usual._replace(rhs=stated.get("right", usual.rhs))


def usual_types(left: str, right_word: str) -> Operands:
    """The types of a dot product that states only its left parts', given the type of its right word."""
    right, total = DOTS[left]
    return Operands(left, "i16" if (left, right_word) == ("i16", "i32") else right, total, 32 // part_bits(left))


def word_of(parts: Sequence[Expr], bits: int = 0) -> Expr:
    """Pack values into one integer, with the first in the lowest bits, as they lie in memory.

    Each takes the width of its type, or else a number of `bits` that it is known to fit without a sign.
    """
    width = expr.bit_width(parts[0].type)
    type = f"i{(bits or width) * len(parts)}"
    integers = [apply("arith.bitcast", part, type=f"i{width}") if expr.is_float(part.type) else part for part in parts]
    shifted = (
        apply("arith.shli", resized(part, type), expr.const((bits or width) * number, type))
        for number, part in enumerate(integers)
    )
    return functools.reduce(operator.or_, shifted)


def part_of(word: Expr, number: Size, type: str) -> Expr:
    """One of the values of a type that `word_of` packed."""
    bits = expr.bit_width(type)
    part = resized(shifted_down(word, bits * number), f"i{bits}")
    return apply("arith.bitcast", part, type=type) if expr.is_float(type) else part


def shifted_down(word: Expr, bits: Size) -> Expr:
    if bits == 0:
        return word
    amount = word.like(bits) if isinstance(bits, int) else apply("arith.index_cast", Index(bits), type=word.type)
    return apply("arith.shrui", word, amount)


def parts_in(word: Expr) -> list[Expr]:
    """The values that `word_of` packed, or the value itself if it made no such word."""
    if not expr.is_op(word, "arith.ori"):
        return [word]
    parts: list[Expr] = []
    while expr.is_op(word, "arith.ori"):
        word, last = word.args
        parts.insert(0, last)
    return [_unwrapped(part) for part in (word, *parts)]


def _unwrapped(part: Expr) -> Expr:
    for name in ("arith.shli", "arith.extui", "arith.bitcast"):
        part = part.args[0] if expr.is_op(part, name) else part
    return part


def nearly_rounded(value: Expr) -> Expr:
    """A float as a bf16 in three operations, where rounding to the nearest even would take nine.

    The error is at most 0.71 of the last place, and has no bias. A NaN stays one, and so does a value that is exact.
    """
    high = apply(
        "arith.shrui", apply("arith.bitcast", expr.as_float(value) * _NUDGE, type="i32"), expr.const(16, "i32")
    )
    return apply("arith.bitcast", apply("arith.trunci", high, type="i16"), type="bf16")


def resized(value: Expr, type: str, is_signed: bool = False) -> Expr:
    """An integer as one of another width."""
    if value.type == type:
        return value
    is_wider = expr.bit_width(type) > expr.bit_width(value.type)
    return apply(("arith.extsi" if is_signed else "arith.extui") if is_wider else "arith.trunci", value, type=type)
