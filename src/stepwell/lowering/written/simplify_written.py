"""Tidy each kernel that runs as written, before it is bufferized. Its loops stay as they are."""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import is_memref, producer_of, run_on_function, written_kernels
from stepwell.ir.written.scripts import run_sequence
from stepwell.lowering.written.hoist_transfers import hoist_from_tensors
from stepwell.lowering.written.scratch import OWNS_BUFFERS

_DIVISIONS = tuple(f"arith.{name}" for name in "divsi divui remsi remui floordivsi ceildivsi ceildivui".split())
_DECOMPOSE_SOFTMAX = """
    %all = transform.structured.match ops{["linalg.softmax"]} in %root : (!op) -> !op
    %parts = transform.structured.decompose_interface %all : (!op) -> !op"""


def simplify_written(module: ir.Module) -> None:
    for func in written_kernels(module):
        if any(op.name == "linalg.softmax" for op in all_operations(func)):
            run_sequence(func, _DECOMPOSE_SOFTMAX)
        if any(_is_affine_on_tensors(op) for op in all_operations(func)):
            run_on_function(func, "lower-affine")  # upstream cannot bufferize an affine loop that carries tensors
        run_on_function(func, "convert-elementwise-to-linalg", "canonicalize", "cse")
        hoist_from_tensors(func)
        run_on_function(func, "canonicalize")
        for op in all_operations(func):
            if op.name in _DIVISIONS and getattr(producer_of(op.operands[1]), "name", "") != "arith.constant":
                _guard_division(op)
            elif op.name == "scf.for" and not any(map(is_memref, op.results)):
                op.attributes[OWNS_BUFFERS] = ir.UnitAttr.get()


def _is_affine_on_tensors(op: Any) -> bool:
    return op.name.startswith("affine.") and any(isinstance(value.type, ir.RankedTensorType) for value in op.results)


def _guard_division(op: Any) -> None:
    """Divide by 1 in place of 0, which would end the process. A vector has such lanes wherever it is masked."""
    divisor = op.operands[1]
    with ir.InsertionPoint(op), op.location:
        is_vector = isinstance(divisor.type, ir.VectorType)
        one = build.constant(1, str(divisor.type.element_type if is_vector else divisor.type))
        one = build.value("vector.broadcast", [one], divisor.type) if is_vector else one
        op.operands[1] = build.value("arith.maxui", [divisor, one], divisor.type)
