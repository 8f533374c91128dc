"""Tidy each kernel that runs as written, before it is bufferized. Its loops stay as they are.

A vector that a loop reads and writes back in every iteration stays in registers instead, and a product that is
summed becomes a `vector.contract`, so that it uses FMA:

scf.for { %t = read %c; write (sum(%a * %b) + %t), %c }       %t = read %c; scf.for iter_args(%t) { contract }; write
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import producer_of, run_on_function, written_kernels
from stepwell.ir.written.scripts import apply_patterns

_DIVISIONS = tuple(f"arith.{name}" for name in "divsi divui remsi remui floordivsi ceildivsi ceildivui".split())
_TO_CONTRACTIONS = ("vector.transfer_permutation_patterns", "vector.reduction_to_contract", "canonicalization")


def simplify_written(module: ir.Module) -> None:
    for func in written_kernels(module):
        run_on_function(func, "convert-elementwise-to-linalg", "cse")
        apply_patterns(func, _TO_CONTRACTIONS)
        run_on_function(func, "cse", "loop-invariant-code-motion", "loop-invariant-subset-hoisting", "canonicalize")
        for op in all_operations(func):
            if op.name in _DIVISIONS and getattr(producer_of(op.operands[1]), "name", "") != "arith.constant":
                _guard_division(op)


def _guard_division(op: Any) -> None:
    """Divide by 1 in place of 0, which would end the process. A vector has such lanes wherever it is masked."""
    divisor = op.operands[1]
    with ir.InsertionPoint(op), op.location:
        is_vector = isinstance(divisor.type, ir.VectorType)
        one = build.constant(1, str(divisor.type.element_type if is_vector else divisor.type))
        one = build.value("vector.broadcast", [one], divisor.type) if is_vector else one
        op.operands[1] = build.value("arith.maxui", [divisor, one], divisor.type)
