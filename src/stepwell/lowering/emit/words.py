"""Take vectors of words apart, and compute their dot products as ordinary arithmetic."""

import functools

from stepwell.ir.analysis.dots import Operands, signless
from stepwell.ir.loops import expr
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, extract, is_vector, shuffle


def parts_of(words: Value, part: str) -> Value:
    """A vector of words as a vector of their parts, which makes its last dimension longer."""
    *outer, lanes = words.type.shape
    count = expr.bit_width(element_type(words)) // expr.bit_width(signless(part))
    return build.value("vector.bitcast", [words], build.shaped_type("vector", [*outer, lanes * count], signless(part)))


def widened(parts: Value, part: str, total: str) -> Value:
    name = "arith.extf" if expr.is_float(part) else "arith.extui" if part.startswith("u") else "arith.extsi"
    return build.value(name, [parts], build.shaped_type("vector", parts.type.shape, total))


def dot_by_arithmetic(left_words: Value, right_words: Value, types: Operands) -> Value:
    """A `stepwell.dot` of two scalars or two vectors, with no special instruction."""
    if not is_vector(left_words):
        a, b = (build.value("vector.broadcast", [word], f"vector<1x{word.type}>") for word in (left_words, right_words))
        return extract(dot_by_arithmetic(a, b, types), 0, types.total)
    left, right, total, depth = types
    letter = "f" if expr.is_float(total) else "i"
    factors = [
        widened(parts_of(words, part), part, total) for words, part in ((left_words, left), (right_words, right))
    ]
    products = build.value(f"arith.mul{letter}", factors, factors[0].type)
    terms = (shuffle(products, products, range(part, products.type.shape[0], depth), total) for part in range(depth))
    return functools.reduce(lambda a, b: build.value(f"arith.add{letter}", [a, b], a.type), terms)
