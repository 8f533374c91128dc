"""A stage of lowering: its passes, and the check of what they leave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.loops.function import Function
from stepwell.ir.mlir.context import all_operations, run_passes, source_line


@dataclass(frozen=True)
class ModulePass:
    name: str
    run: Callable[[ir.Module], None]


@dataclass(frozen=True)
class GraphPass:
    """It changes the `Function` view of `main`, and may return another host function to go beside it."""

    name: str
    run: Callable[[Function], Function | None]


Pass: TypeAlias = ModulePass | GraphPass


def upstream(pipeline: str) -> ModulePass:
    """One of MLIR's passes, with its options."""
    return ModulePass(pipeline.partition("{")[0], lambda module: run_passes(module, pipeline))


@dataclass(frozen=True)
class Stage:
    """A stage accepts what the one before leaves."""

    name: str
    passes: Sequence[Pass]  # each with a name of its own
    leaves: tuple[str, ...] | None  # dialects, and single operations by their full names; None for any

    def check(self, module: ir.Module) -> None:
        """Passes often report success having done nothing, and what they left would crash a later one."""
        allowed = {"builtin.module", *(self.leaves or ())}
        for op in all_operations(module) if self.leaves else ():
            if op.name not in allowed and op.name.partition(".")[0] not in allowed:
                where = f", from {line}" if (line := source_line(op.location)) else ""
                raise CompileError(f"`{op.name}` is not legal at stage `{self.name}`{where}")
        verify(module, f"at stage `{self.name}`")


def verify(module: ir.Module, when: str) -> None:
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompileError(f"the IR is not valid {when}: {error}") from None
