"""Words, which are integers that each hold a few narrow operands of a product, and their dot products as arithmetic."""

import functools

from stepwell.ir.loops import expr
from stepwell.ir.loops.function import DOTS
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, extract, is_vector, shuffle


def signless(type: str) -> str:
    return type.replace("u", "i")


def word_types(left: str, right_word: str) -> tuple[str, str, int]:
    """For a `stepwell.dot`, the type of the right parts, the type of the sum, and how many parts a word has."""
    right, total = DOTS[left]
    return "i16" if (left, right_word) == ("i16", "i32") else right, total, 32 // expr.bit_width(signless(left))


def parts_of(words: Value, part: str) -> Value:
    """A vector of words as a vector of their parts, which makes its last dimension longer."""
    *outer, lanes = words.type.shape
    count = expr.bit_width(element_type(words)) // expr.bit_width(signless(part))
    return build.value("vector.bitcast", [words], build.shaped_type("vector", [*outer, lanes * count], signless(part)))


def widened(parts: Value, part: str, total: str) -> Value:
    name = "arith.extf" if expr.is_float(part) else "arith.extui" if part.startswith("u") else "arith.extsi"
    return build.value(name, [parts], build.shaped_type("vector", parts.type.shape, total))


def dot_by_arithmetic(left_words: Value, right_words: Value, left: str) -> Value:
    """A `stepwell.dot` of two scalars or two vectors, with no special instruction. `left` is its left parts' type."""
    if not is_vector(left_words):
        a, b = (build.value("vector.broadcast", [word], f"vector<1x{word.type}>") for word in (left_words, right_words))
        return extract(dot_by_arithmetic(a, b, left), 0, DOTS[left][1])
    right, total, depth = word_types(left, element_type(right_words))
    letter = "f" if expr.is_float(total) else "i"
    factors = [
        widened(parts_of(words, part), part, total) for words, part in ((left_words, left), (right_words, right))
    ]
    products = build.value(f"arith.mul{letter}", factors, factors[0].type)
    terms = (shuffle(products, products, range(part, products.type.shape[0], depth), total) for part in range(depth))
    return functools.reduce(lambda a, b: build.value(f"arith.add{letter}", [a, b], a.type), terms)
