"""Decide how much of LLVM's optimizer a module needs.

Our schedules have already vectorized, unrolled and ordered their loops. Three of LLVM's passes then give code that runs
as fast as its whole pipeline's, in little over half the time, once MLIR has moved the invariant work out of the loops.
"""

from torch_mlir import ir

from stepwell.ir.loops.function import WHILE
from stepwell.ir.loops.reader import is_kernel
from stepwell.ir.loops.rewriting import hosts
from stepwell.ir.mlir.context import all_operations, functions, run_passes
from stepwell.lowering.emit.kernel import HOT
from stepwell.lowering.schedules.attribute import APPLIED

LEAN = "stepwell.lean"  # on a module for which the few passes are enough
ONLY_LAUNCHES = "stepwell.only_launches"  # on one that holds no kernel and no loop, and so needs no optimization


def choose_effort(module: ir.Module) -> None:
    """The whole pipeline is for hot kernels, for loops that no schedule wrote, and for a host that loops."""
    kernels = list(filter(is_kernel, functions(module)))
    if any(HOT in func.attributes or APPLIED not in func.attributes for func in kernels):
        return
    if any(op.name == WHILE for func in hosts(module) for op in all_operations(func)):
        return
    module.operation.attributes[LEAN] = ir.UnitAttr.get()
    if kernels:
        run_passes(module, "loop-invariant-code-motion", "cse")
    else:
        module.operation.attributes[ONLY_LAUNCHES] = ir.UnitAttr.get()
