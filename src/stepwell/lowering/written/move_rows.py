"""Lower each chain of `vector.broadcast`, `vector.transpose` and `vector.shape_cast` as a whole, row by row.

A row is a vector's last dimension. Upstream lowers each step of such a chain alone and element by element, although
most rows of the result are a row of the source, or one of its elements repeated:

%b = broadcast %a : 4x1 to 16x4x1; %t = transpose %b : 4x16x1; %r = shape_cast %t : 4x16     4 broadcasts of %a[i, 0]
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir.context import all_operations
from stepwell.lowering.written.rows import MOVES, Rows, from_rows, shape_of


def move_rows(func: Any) -> None:
    for op in reversed([op for op in all_operations(func) if op.name in MOVES]):  # the end of a chain comes first
        shape = shape_of(op.result)
        if next(iter(op.result.uses), None) is None:
            op.erase()
        elif shape and max(len(shape), len(shape_of(op.operands[0]))) > 1:
            with ir.InsertionPoint(op), op.location:
                source = Rows(op.result)
                rows = [source.row(positions) for positions in source.positions.reshape(-1, shape[-1])]
                op.result.replace_all_uses_with(from_rows(rows, op.result.type))
            op.erase()
