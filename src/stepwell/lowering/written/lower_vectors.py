"""Lower the vector operations of each kernel that runs as written to those that LLVM has, with upstream's patterns.

vector.contract on vector<8x32xf32>           8 of vector.fma on vector<32xf32>
vector.transfer_read of vector<8x32xf32>      8 of vector.load
"""

import math
from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import body_of, is_memref, operations_in, run_on_function, unsupported, written_kernels
from stepwell.ir.written.scripts import apply_patterns
from stepwell.lowering.written.contract_rows import contract_rows
from stepwell.lowering.written.hoist_transfers import hoist_from_memrefs
from stepwell.lowering.written.move_rows import move_rows
from stepwell.lowering.written.rows import constant_like, from_rows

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
_NEUTRAL = {"#vector.kind<maximumf>": -math.inf, "#vector.kind<minimumf>": math.inf}
# Left to LLVM, arithmetic on bf16 would be truncated, where it must be rounded.
_WIDEN = ("math-extend-to-supported-types", "arith-emulate-unsupported-floats{source-types=bf16 target-type=f32}")


def lower_vectors(module: ir.Module) -> None:
    for func in written_kernels(module):
        _refuse_packed_bits(func)
        for op in all_operations(func):
            if op.name in ("vector.load", "vector.store"):
                _split_rows(op)
        run_on_function(func, "fold-memref-alias-ops", "canonicalize", "cse", "loop-invariant-code-motion")
        hoist_from_memrefs(func)
        contract_rows(func)
        apply_patterns(func, *_ARITHMETIC, _reduction_patterns(func), ["canonicalization"])
        _unmask_extrema(func)
        run_on_function(func, "lower-vector-mask", "convert-vector-to-scf{full-unroll=true}", "canonicalize")
        move_rows(func)
        apply_patterns(func, *_MOVES)
        _allow_fma(func)
        run_on_function(func, "memref-expand", "math-expand-ops{ops=fpowi,rsqrt}", *_WIDEN, "convert-index-to-llvm")


def _reduction_patterns(func: Any) -> list[str]:
    """Reduce within vectors if any reduction is along their lanes. Otherwise add whole vectors."""
    reductions = [op for op in all_operations(func) if op.name == "vector.multi_reduction"]
    is_along_lanes = any(op.operands[0].type.rank - 1 in list(op.attributes["reduction_dims"]) for op in reductions)
    strategy = "innerreduction" if is_along_lanes else "innerparallel"
    return [f'vector.{name} lowering_strategy = "{strategy}"' for name in _REDUCTIONS]


def _unmask_extrema(func: Any) -> None:
    """Put an infinity in the lanes that a maximum or a minimum skips. Upstream would put a finite number there."""
    for mask in [op for op in all_operations(func) if op.name == "vector.mask"]:
        reduction = operations_in(body_of(mask))[0]
        if reduction.name != "vector.reduction" or (kind := str(reduction.attributes["kind"])) not in _NEUTRAL:
            continue
        vector = reduction.operands[0]
        with ir.InsertionPoint(mask), mask.location:
            neutral = constant_like(_NEUTRAL[kind], vector)
            reduction.operands[0] = build.value("arith.select", [mask.operands[0], vector, neutral], vector.type)
            mask.result.replace_all_uses_with(reduction.clone().result)
        mask.erase()


def _split_rows(op: Any) -> None:
    """Load or store a vector of several dimensions one row at a time, which upstream does only for transfers."""
    is_store = op.name == "vector.store"
    vector, (memref, *start) = op.operands[0] if is_store else op.result, list(op.operands)[is_store:]
    if vector.type.rank < 2 or vector.type == memref.type.element_type:
        return
    row_type, rows = ir.VectorType.get(vector.type.shape[-1:], vector.type.element_type), []
    with ir.InsertionPoint(op), op.location:
        for row in np.ndindex(*vector.type.shape[:-1]):
            offsets = (build.constant(n, "index") for n in (*[0] * (len(start) - vector.type.rank), *row, 0))
            place = [memref, *(build.value("arith.addi", pair, "index") for pair in zip(start, offsets))]
            if is_store:
                stored = build.value(
                    "vector.extract", [vector], row_type, static_position=ir.DenseI64ArrayAttr.get(row)
                )
                build.operation("vector.store", [stored, *place])
            else:
                rows.append(build.value("vector.load", place, row_type))
        if not is_store:
            vector.replace_all_uses_with(from_rows(rows, vector.type))
    op.erase()


def _allow_fma(func: Any) -> None:
    """A script that canonicalizes a contraction of depth 1 leaves a separate product and sum."""
    for op in all_operations(func):
        if op.name in ("arith.mulf", "arith.addf") and isinstance(op.result.type, ir.VectorType):
            op.attributes["fastmath"] = build.parse_attribute("#arith.fastmath<contract>")


def _refuse_packed_bits(func: Any) -> None:
    """LLVM packs the lanes of a vector bit against bit, where an array pads each element to 1, 2, 4 or more bytes."""
    for op in (op for op in all_operations(func) if op.name.startswith("vector.")):
        for element in (value.type.element_type for value in op.operands if is_memref(value)):
            if isinstance(element, ir.IntegerType) and element.width not in (8, 16, 32, 64, 128):
                why = f"moves a vector of {element} to or from memory, which is not supported: use i8, i16, i32 or i64"
                raise unsupported(op, why)
