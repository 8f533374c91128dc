"""One step of a register tile as a `vector.contract`: how it is written, and how its operands are found again.

%totals = vector.contract %lhs, %rhs, %totals : vector<6x1xf32>, vector<2x8x1xf32> into vector<6x2x8xf32>

The dimensions are the rows, the vectors of a row, their lanes, and the terms that one step adds. The lanes keep a
dimension of their own, so that each row of the totals is a register.
"""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.analysis.dots import Operands
from stepwell.ir.loops import expr, poly
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, extract, maker_of, stacked, unstacked
from stepwell.lowering.emit.words import parts_of, widened
from stepwell.lowering.multipliers.multiplier import Multiplier

CONTRACT = "vector.contract"
MULTIPLIER = "stepwell.multiplier"  # the name of the multiplier that is to lower an operation
_ROW, _VECTOR, _LANE, _TERM = poly.counters(4)
_INDICES = (_ROW, _TERM), (_VECTOR, _LANE, _TERM), (_ROW, _VECTOR, _LANE)
_WIDENINGS = ("arith.extf", "arith.extsi", "arith.extui")


def _meaning() -> dict[str, Any]:
    """The attributes that say what a contraction computes."""
    kinds = ("parallel", "parallel", "parallel", "reduction")
    return {
        "indexing_maps": build.attribute([affine.to_map(indices, 4) for indices in _INDICES]),
        "iterator_types": build.attribute([build.parse_attribute(f"#vector.iterator_type<{kind}>") for kind in kinds]),
        "kind": build.parse_attribute("#vector.kind<add>"),
    }


def write_contract(multiplier: Multiplier, totals: Value, lhs: Sequence[Value], rhs: Sequence[Value]) -> Value:
    """Add to the totals the products of a scalar for each row and the vectors of a row."""
    types = multiplier.operands
    left = build.value("vector.from_elements", lhs, f"vector<{len(lhs)}x1x{lhs[0].type}>")
    right = stacked(rhs, [len(rhs)])
    shape = [*right.type.shape, types.depth]
    if types.depth > 1:
        left, right = widened(parts_of(left, types.lhs), types.lhs, types.total), parts_of(right, types.rhs)
    right = build.value("vector.shape_cast", [right], build.shaped_type("vector", shape, element_type(right)))
    if types.depth > 1:
        right = widened(right, types.rhs, types.total)
    return build.value(CONTRACT, [left, right, totals], totals.type, **_meaning(), **{MULTIPLIER: multiplier.name})


def contract_types(op: Any) -> Operands | None:
    """The types that a contraction multiplies, or None if it does not compute what `write_contract` would."""
    left, right, totals = op.operands
    if any(op.attributes[name] != meaning for name, meaning in _meaning().items()):
        return None
    depth, total = left.type.shape[1], element_type(totals)
    if depth == 1:
        return Operands(element_type(left), element_type(right), total)
    if maker_of(left) not in _WIDENINGS or maker_of(right) not in _WIDENINGS:
        return None
    return Operands(_narrow_type(left.owner), _narrow_type(right.owner), total, depth)


def contract_operands(op: Any) -> tuple[list[Value], list[Value]]:
    """The scalar of each row and the vectors of a row, which a multiplier takes, of a contraction that has types.

    They are the values that `write_contract` was given, unless a pass such as `canonicalize` has folded those away.
    """
    left, right, totals = op.operands
    (rows, vectors, lanes), depth = totals.type.shape, left.type.shape[1]
    if depth > 1:
        left, right = left.owner.operands[0], right.owner.operands[0]
    right = _cast("vector.shape_cast", right, [vectors, lanes * depth], element_type(right))
    if depth > 1:
        left_word, right_word = (f"i{depth * expr.bit_width(element_type(parts))}" for parts in (left, right))
        left = _cast("vector.bitcast", left, [rows, 1], left_word)
        right = _cast("vector.bitcast", right, [vectors, lanes], right_word)
    if maker_of(left) == "vector.from_elements":
        return list(left.owner.operands), unstacked(right)
    return [extract(row, 0, element_type(row)) for row in unstacked(left)], unstacked(right)


def _narrow_type(widening: Any) -> str:
    type = element_type(widening.operands[0])
    return f"u{type[1:]}" if widening.operation.name == "arith.extui" else type


def _cast(name: str, value: Value, shape: Sequence[int], element: str) -> Value:
    """Cast a vector with the operation `name`. One that was made by the opposite cast gives back its operand."""
    type = build.shaped_type("vector", shape, element)
    if maker_of(value) == name and value.owner.operands[0].type == type:
        return value.owner.operands[0]
    return build.value(name, [value], type)
