"""One step of a register tile as a `vector.contract`: how it is written, and how its operands are found again.

%totals = vector.contract %lhs, %rhs, %totals : vector<6x1xf32>, vector<2x8x1xf32> into vector<6x2x8xf32>

The dimensions are the rows, the vectors of a row, their lanes, and the terms that one step adds. The lanes keep a
dimension of their own, so that each row of the totals is a register.
"""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.mlir import affine, build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, maker_of, stacked
from stepwell.lowering.emit.words import parts_of, widened
from stepwell.lowering.multipliers.multiplier import Multiplier, Operands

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


def read_contract(op: Any) -> tuple[Operands, list[Value], Value] | None:
    """The types, the rows' scalars and the stacked vectors of a contraction in the form of `write_contract`."""
    left, right, totals = op.operands
    if any(op.attributes[name] != meaning for name, meaning in _meaning().items()):
        return None
    depth, total = left.type.shape[1], element_type(totals)
    types = [element_type(left), element_type(right)]
    if depth > 1:
        if maker_of(left) not in _WIDENINGS or maker_of(right) not in _WIDENINGS:
            return None
        types = [_narrow_type(left.owner), _narrow_type(right.owner)]
        left, right = _operand_of(left.owner.operands[0], "vector.bitcast"), right.owner.operands[0]
    right = _operand_of(right, "vector.shape_cast")
    right = _operand_of(right, "vector.bitcast") if depth > 1 else right
    if left is None or right is None or maker_of(left) != "vector.from_elements":
        return None
    rows, *row = totals.type.shape
    fills_word = depth == 1 or expr.bit_width(element_type(left)) == 32
    if left.type.shape != [rows, 1] or right.type.shape != row or not fills_word:
        return None
    return Operands(types[0], types[1], total, depth), list(left.owner.operands), right


def _narrow_type(widening: Any) -> str:
    type = element_type(widening.operands[0])
    return f"u{type[1:]}" if widening.operation.name == "arith.extui" else type


def _operand_of(value: Value | None, name: str) -> Value | None:
    """The first operand of the operation that gives a value, if that operation has a given name."""
    return value.owner.operands[0] if value is not None and maker_of(value) == name else None
