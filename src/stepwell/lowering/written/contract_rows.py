"""Lower a `vector.contract` of floats to one `vector.fma` for each row of its result and each step of its depth.

contract vector<4x1>, vector<1x16> into vector<4x16>          4 of fma(broadcast %a[i, 0], %b[0], %c[i])

Upstream does this only for a plain matmul. A batch, a packed tile or a window would get a sum across lanes for each
element. Masks, integers and results that have no row are left to upstream.
"""

from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.lowering.written.rows import Rows, from_rows, shape_of


def contract_rows(func: Any) -> None:
    for op in all_operations(func):
        if op.name == "vector.contract" and op.parent.name != "vector.mask" and _sums_rows_of_floats(op):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(from_rows(_multiplied(op), op.result.type))
            op.erase()


def _sums_rows_of_floats(op: Any) -> bool:
    if not shape_of(op.result) or str(op.attributes.get("kind", "#vector.kind<add>")) != "#vector.kind<add>":
        return False
    element = op.result.type.element_type
    return isinstance(element, ir.FloatType) and all(value.type.element_type == element for value in op.operands)


def _multiplied(op: Any) -> list[Any]:
    """The rows of a contraction's result."""
    loops = [[dim.position for dim in attribute.value.results] for attribute in op.attributes["indexing_maps"]]
    sizes = {loop: size for dims, value in zip(loops, op.operands) for loop, size in zip(dims, shape_of(value))}
    *outer, lane = loops[2]
    order = [*(loop for loop in sorted(sizes) if loop not in loops[2]), *outer, lane]
    counters = dict(zip(order, np.indices([sizes[loop] for loop in order])))
    lhs, rhs, start = operands = list(map(Rows, op.operands))
    rows = start.positions.size // sizes[lane]
    # For each operand, the positions that each step of the depth reads for each row.
    left, right, first = (
        operand.positions[tuple(counters[loop] for loop in dims)].reshape(-1, rows, sizes[lane])
        for operand, dims in zip(operands, loops)
    )
    totals = list(map(start.row, first[0]))
    for left_rows, right_rows in zip(left, right):
        totals = [
            build.value("vector.fma", [lhs.row(a), rhs.row(b), total], total.type)
            for a, b, total in zip(left_rows, right_rows, totals)
        ]
    return totals
