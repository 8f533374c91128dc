"""One step of a register tile as a `vector.contract`: how it is written, and how its operands are found again.

%totals = vector.contract %lhs, %rhs, %totals : vector<6x1xf32>, vector<2x8x1xf32> into vector<6x2x8xf32>

The dimensions are the rows, the vectors of a row, their lanes, and the terms that one step adds. The lanes keep a
dimension of their own, so that each row of the totals is a register. For a multiplier that takes several words at a
time, those are one more dimension.
"""

import math
from collections.abc import Sequence
from typing import Any

from stepwell.ir.analysis.dots import Operands
from stepwell.ir.loops import expr, poly
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, extract, is_vector, maker_of, stacked, unstacked
from stepwell.lowering.emit.words import parts_of, widened
from stepwell.lowering.multipliers.multiplier import Multiplier

CONTRACT = "vector.contract"
MULTIPLIER = "stepwell.multiplier"  # the name of the multiplier that is to lower an operation
_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")


def _meaning(has_words: bool) -> dict[str, Any]:
    """The attributes that say what a contraction computes."""
    row, vector, lane, *words, term = counters = poly.counters(4 + has_words)
    indices = (row, *words, term), (*words, vector, lane, term), (row, vector, lane)
    kinds = ["parallel"] * 3 + ["reduction"] * (len(counters) - 3)
    return {
        "indexing_maps": build.attribute([affine.to_map(index, len(counters)) for index in indices]),
        "iterator_types": build.attribute([build.parse_attribute(f"#vector.iterator_type<{kind}>") for kind in kinds]),
        "kind": build.parse_attribute("#vector.kind<add>"),
    }


def write_contract(multiplier: Multiplier, totals: Value, lhs: Sequence[Value], rhs: Sequence[Value]) -> Value:
    """Add to the totals the products of the operands of one of a multiplier's steps."""
    types, (rows, vectors, lanes) = multiplier.operands, totals.type.shape
    words = list(lhs[0].type.shape) if is_vector(lhs[0]) else []
    left = (
        stacked(lhs, [rows]) if words else build.value("vector.from_elements", lhs, f"vector<{rows}x1x{lhs[0].type}>")
    )
    right = stacked(rhs, [*words, vectors])
    if types.depth > 1:
        left, right = parts_of(left, types.lhs), parts_of(right, types.rhs)
    left = _cast("vector.shape_cast", left, [rows, *words, types.depth], element_type(left))
    right = _cast("vector.shape_cast", right, [*words, vectors, lanes, types.depth], element_type(right))
    if types.depth > 1:
        left, right = widened(left, types.lhs, types.total), widened(right, types.rhs, types.total)
    attributes = _meaning(bool(words)) | {MULTIPLIER: multiplier.name}
    return build.value(CONTRACT, [left, right, totals], totals.type, **attributes)


def contract_words(op: Any) -> int:
    """How many words of the depth a contraction takes."""
    return int(math.prod(op.operands[0].type.shape[1:-1]))


def contract_types(op: Any) -> Operands | None:
    """The types that a contraction multiplies, or None if it does not compute what `write_contract` would."""
    left, right, totals = op.operands
    if any(op.attributes[name] != meaning for name, meaning in _meaning(left.type.rank > 2).items()):
        return None
    depth, total = left.type.shape[-1], element_type(totals)
    if depth == 1:
        return Operands(element_type(left), element_type(right), total)
    if maker_of(left) not in _WIDENINGS or maker_of(right) not in _WIDENINGS:
        return None
    return Operands(_narrow_type(left.owner), _narrow_type(right.owner), total, depth)


def contract_operands(op: Any) -> tuple[list[Value], list[Value]]:
    """The operands of a multiplier's step, for a contraction that has types.

    They are the values that `write_contract` was given, unless a pass such as `canonicalize` has folded those away.
    """
    left, right, totals = op.operands
    (rows, vectors, lanes), (_, *words, depth) = totals.type.shape, left.type.shape
    if depth > 1:
        left, right = left.owner.operands[0], right.owner.operands[0]
    left = _cast("vector.shape_cast", left, [rows, math.prod(words) * depth], element_type(left))
    right = _cast("vector.shape_cast", right, [*words, vectors, lanes * depth], element_type(right))
    if depth > 1:
        left_word, right_word = (f"i{depth * expr.bit_width(element_type(parts))}" for parts in (left, right))
        left = _cast("vector.bitcast", left, [rows, math.prod(words)], left_word)
        right = _cast("vector.bitcast", right, [*words, vectors, lanes], right_word)
    if words:
        return unstacked(left), unstacked(right)
    if maker_of(left) == "vector.from_elements":
        return list(left.owner.operands), unstacked(right)
    return [extract(row, 0, element_type(row)) for row in unstacked(left)], unstacked(right)


def _narrow_type(widening: Any) -> str:
    type = element_type(widening.operands[0])
    return f"u{type[1:]}" if widening.operation.name == "arith.extui" else type


def _cast(name: str, value: Value, shape: Sequence[int], element: str) -> Value:
    """Cast a vector with the operation `name`. One that was made by the opposite cast gives back its operand."""
    type = build.shaped_type("vector", shape, element)
    if value.type == type:
        return value
    if maker_of(value) == name and value.owner.operands[0].type == type:
        return value.owner.operands[0]
    return build.value(name, [value], type)
