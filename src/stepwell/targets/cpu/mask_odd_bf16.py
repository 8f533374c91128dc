"""Load and store a vector of 9, 17 or 25 bf16 values as a longer one under a mask.

With AVX-512 BF16, LLVM cuts such an access into whole registers and one lone bf16, on which it then aborts.
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.mlir.vectors import is_vector

_LEAST_LANES = 8  # of a register


def mask_odd_bf16(module: ir.Module) -> None:
    for op in all_operations(module):
        if op.name not in ("llvm.load", "llvm.store"):
            continue
        value = op.result if op.name == "llvm.load" else op.operands[0]
        if not is_vector(value) or str(value.type.element_type) != "bf16":
            continue
        if (width := value.type.shape[0]) > 1 and width % _LEAST_LANES == 1:
            with ir.InsertionPoint(op), op.location:
                _access_under_mask(op, width)
            op.erase()


def _access_under_mask(op: Any, width: int) -> None:
    padded = width - 1 + _LEAST_LANES
    flags = ", ".join("true" if lane < width else "false" for lane in range(padded))
    lanes = build.parse_attribute(f"dense<[{flags}]> : vector<{padded}xi1>")
    mask = build.value("llvm.mlir.constant", [], f"vector<{padded}xi1>", value=lanes)
    alignment = build.parse_attribute("2 : i32")
    if op.name == "llvm.load":
        loaded = build.value(
            "llvm.intr.masked.load", [op.operands[0], mask], f"vector<{padded}xbf16>", alignment=alignment
        )
        op.result.replace_all_uses_with(_resized(loaded, width))
    else:
        value, pointer = op.operands
        build.operation("llvm.intr.masked.store", [_resized(value, padded), pointer, mask], alignment=alignment)


def _resized(vector: Value, width: int) -> Value:
    picks = ir.DenseI32ArrayAttr.get([min(lane, vector.type.shape[0] - 1) for lane in range(width)])
    return build.value("llvm.shufflevector", [vector, vector], f"vector<{width}xbf16>", mask=picks)
