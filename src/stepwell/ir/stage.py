"""A stage of lowering, and the check of what it leaves."""

from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.context import all_operations, source_line


@dataclass(frozen=True)
class Stage:
    """A stage accepts what the one before leaves."""

    name: str
    run: Callable[[ir.Module], None]
    leaves: tuple[str, ...] | None  # dialects, and single operations by their full names; None for any

    def check(self, module: ir.Module) -> None:
        """Passes often report success having done nothing, and what they left would crash a later one."""
        allowed = {"builtin.module", *(self.leaves or ())}
        for op in all_operations(module) if self.leaves else ():
            if op.name not in allowed and op.name.partition(".")[0] not in allowed:
                where = f", from {line}" if (line := source_line(op.location)) else ""
                raise CompileError(f"`{op.name}` is not legal at stage `{self.name}`{where}")
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise CompileError(f"the IR is not valid at stage `{self.name}`: {error}") from None
