"""Tidy each kernel that runs as written, before it is bufferized. Its loops stay as they are."""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import integer_constant, is_memref, run_on_function, written_kernels
from stepwell.ir.written.scripts import run_sequence
from stepwell.lowering.written.hoist_transfers import hoist_from_tensors
from stepwell.lowering.written.rows import constant_like
from stepwell.lowering.written.scratch import OWNS_BUFFERS

_SIGNED_DIVISIONS = (
    *("arith.divsi", "arith.remsi", "arith.floordivsi", "arith.ceildivsi"),
    *("index.divs", "index.rems", "index.floordivs", "index.ceildivs"),
)
_DIVISIONS = (
    *_SIGNED_DIVISIONS,
    *("arith.divui", "arith.remui", "arith.ceildivui", "index.divu", "index.remu", "index.ceildivu"),
)
_EQUAL = 0  # as the predicate of `arith.cmpi`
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
            if op.name in _DIVISIONS and (integer_constant(op.operands[1]) or 0) < 1:
                _guard_division(op)
            elif op.name == "scf.for" and not any(map(is_memref, op.results)):
                op.attributes[OWNS_BUFFERS] = ir.UnitAttr.get()


def _is_affine_on_tensors(op: Any) -> bool:
    return op.name.startswith("affine.") and any(isinstance(value.type, ir.RankedTensorType) for value in op.results)


def _guard_division(op: Any) -> None:
    """Divide by 1 where the processor would end the process: in place of 0, and of -1 under the least integer.

    A vector has lanes of 0 wherever it is masked. The least integer divided by 1 is its negation, wrapped.
    """
    dividend, divisor = op.operands
    is_vector = isinstance(divisor.type, ir.VectorType)
    with ir.InsertionPoint(op), op.location:
        one = constant_like(1, divisor)
        if op.name in _SIGNED_DIVISIONS:
            least = -(2 ** (getattr(divisor.type.element_type if is_vector else divisor.type, "width", 64) - 1))
            is_least, is_minus_one = _equals(dividend, least), _equals(divisor, -1)
            overflows = build.value("arith.andi", [is_least, is_minus_one], is_least.type)
            divisor = build.value("arith.select", [overflows, one, divisor], divisor.type)
        op.operands[1] = build.value("arith.maxui", [divisor, one], divisor.type)


def _equals(value: Value, number: int) -> Value:
    flag = build.parse_type("i1")
    type = ir.VectorType.get(value.type.shape, flag) if isinstance(value.type, ir.VectorType) else flag
    return build.value("arith.cmpi", [value, constant_like(number, value)], type, predicate=_EQUAL)
