"""Keep LLVM from mixing the steps of a reduction loop.

A register tile leaves one or two registers free. LLVM's scheduler, which may start a step's loads during the step
before, then runs out of them, and the accumulators end up on the stack. LLVM also regroups sums of integers.
"""

from collections.abc import Sequence

from torch_mlir import ir

from stepwell.ir.loops.expr import byte_width
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, is_vector
from stepwell.lowering.description import Core

_REGISTER_BYTES = (16, 32, 64)


def fence(accumulators: Sequence[Value], core: Core) -> None:
    """Require the accumulators to be complete and in registers here, by an empty piece of assembly that reads them.

    Nothing is required of a tile that does not fit the registers, or whose vectors are not whole registers.
    """
    fits = len(accumulators) < core.registers and all(_fills_register(value, core) for value in accumulators)
    if core.register_constraint and fits:
        constraints = ",".join([core.register_constraint] * len(accumulators))
        build.operation(
            "llvm.inline_asm", accumulators, asm_string="", constraints=constraints, has_side_effects=ir.UnitAttr.get()
        )


def _fills_register(value: Value, core: Core) -> bool:
    if not is_vector(value) or value.type.rank != 1 or core.vector_bytes not in _REGISTER_BYTES:
        return False
    return bool(value.type.shape[0] * byte_width(element_type(value)) == core.vector_bytes)
