"""Lower the vector operations of each kernel that runs as written to those that LLVM has, with upstream's patterns.

vector.contract on vector<8x32xf32>           8 of vector.fma on vector<32xf32>
vector.transfer_read of vector<8x32xf32>      8 of vector.load
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import is_memref, run_on_function, unsupported, written_kernels
from stepwell.ir.written.scripts import apply_patterns, run_sequence
from stepwell.lowering.written.contract_rows import contract_rows
from stepwell.lowering.written.move_rows import move_rows

_ARITHMETIC = (
    ["vector.lower_masked_transfers", "vector.transfer_permutation_patterns"],
    ['vector.lower_contraction lowering_strategy = "outerproduct"'],
    ["vector.lower_outerproduct", "vector.lower_scan"],
)
_REDUCTIONS = ("reorder_multi_reduction_dims", "multi_reduction_flattening", "multi_reduction_unrolling")
_MOVES = (
    ["vector.lower_transfer max_transfer_rank = 1"],
    ["vector.lower_transpose", "vector.lower_shape_cast", "vector.lower_broadcast", "vector.lower_gather"],
    ["vector.lower_masks", "vector.lower_create_mask", "canonicalization"],
)


def lower_vectors(module: ir.Module) -> None:
    for func in written_kernels(module):
        _refuse_packed_bits(func)
        run_on_function(func, "fold-memref-alias-ops", "canonicalize", "cse", "loop-invariant-code-motion")
        run_sequence(func, "%_ = transform.structured.hoist_redundant_vector_transfers %root : (!op) -> !op")
        contract_rows(func)
        apply_patterns(func, *_ARITHMETIC, _reduction_patterns(func), ["canonicalization"])
        run_on_function(func, "lower-vector-mask", "convert-vector-to-scf{full-unroll=true}", "canonicalize")
        move_rows(func)
        apply_patterns(func, *_MOVES)
        _allow_fma(func)
        run_on_function(func, "memref-expand", "math-expand-ops{ops=fpowi,rsqrt}", "convert-index-to-llvm", "cse")


def _reduction_patterns(func: Any) -> list[str]:
    """Reduce within vectors if any reduction is along their lanes. Otherwise add whole vectors."""
    reductions = [op for op in all_operations(func) if op.name == "vector.multi_reduction"]
    is_along_lanes = any(op.operands[0].type.rank - 1 in list(op.attributes["reduction_dims"]) for op in reductions)
    strategy = "innerreduction" if is_along_lanes else "innerparallel"
    return [f'vector.{name} lowering_strategy = "{strategy}"' for name in _REDUCTIONS]


def _allow_fma(func: Any) -> None:
    """A script that canonicalizes a contraction of depth 1 leaves a separate product and sum."""
    for op in all_operations(func):
        if op.name in ("arith.mulf", "arith.addf") and isinstance(op.result.type, ir.VectorType):
            op.attributes["fastmath"] = build.parse_attribute("#arith.fastmath<contract>")


def _refuse_packed_bits(func: Any) -> None:
    """LLVM stores a vector of `i1` as bits, where an array has a byte for each element."""
    for op in all_operations(func):
        if op.name.startswith("vector.") and any(
            is_memref(v) and str(v.type.element_type) == "i1" for v in op.operands
        ):
            raise unsupported(op, "moves a vector of i1 to or from memory, which is not supported: use i8")
