"""A stage of lowering: its passes, and the check of what they leave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.loops.function import Function
from stepwell.ir.mlir.context import all_operations, run_passes, source_line
from stepwell.ir.operations import check_operations


@dataclass(frozen=True)
class ModulePass:
    name: str
    run: Callable[[ir.Module], None]


@dataclass(frozen=True)
class GraphPass:
    """A pass that changes the `Function` view of `main`, and may return another host function to go beside it."""

    name: str
    run: Callable[[Function], Function | None]


@dataclass(frozen=True)
class OutliningPass:
    """A pass that changes the `Function` view of `main` as a `GraphPass` does, and appends kernels to the module."""

    name: str
    run: Callable[[Function, ir.Module], None]


Pass: TypeAlias = ModulePass | GraphPass | OutliningPass


def upstream(pipeline: str) -> ModulePass:
    """A pass that runs one of MLIR's own, given as its name and its options."""
    return ModulePass(pipeline.partition("{")[0], lambda module: run_passes(module, pipeline))


@dataclass(frozen=True)
class Stage:
    """A named list of passes, which accepts what the stage before it leaves."""

    name: str
    passes: Sequence[Pass]  # each with a name of its own
    leaves: tuple[str, ...] | None  # dialects, and single operations by their full names; None for any

    def check(self, module: ir.Module) -> None:
        """Raise a `CompileError` if the module is not valid, or holds an operation that the stage may not leave.

        Passes often report success having done nothing, and what they left would crash a later one.
        """
        when, operations = f"at stage `{self.name}`", all_operations(module)
        allowed = {"builtin.module", *(self.leaves or ())}
        names = [op.name for op in operations]
        for name in dict.fromkeys(names) if self.leaves else ():
            if name not in allowed and name.partition(".")[0] not in allowed:
                where = f", from {line}" if (line := source_line(operations[names.index(name)].location)) else ""
                raise CompileError(f"`{name}` is not legal {when}{where}")
        _verify_upstream(module, when)
        check_operations((op for op, name in zip(operations, names) if name.startswith("stepwell.")), when)


@dataclass(frozen=True)
class StagedPass(ModulePass):
    """A pass that holds a whole stage, `earlier`, followed by one more pass, `last`. It starts a later stage.

    The CPU's `schedule` holds the stage `tiles` and then `vectorize`. Users see `tiles` as a stage like any other,
    while the list that `CpuTarget.stages` returns keeps the three entries that other targets take by position. A
    target that replaces this pass has no such stage.
    """

    earlier: Stage  # its `leaves` are only those that the later stage lacks
    last: ModulePass

    @classmethod
    def of(cls, name: str, earlier: Stage, last: ModulePass) -> "StagedPass":
        def run(module: ir.Module) -> None:
            for step in (*earlier.passes, last):
                assert isinstance(step, ModulePass)
                step.run(module)

        return cls(name, run, earlier, last)


def opened(stages: Sequence[Stage]) -> list[Stage]:
    """The same stages, with each leading `StagedPass` replaced by the stage and the pass that it stands for."""
    result = []
    for stage in stages:
        if stage.passes and isinstance(first := stage.passes[0], StagedPass):
            result.append(
                replace(first.earlier, leaves=stage.leaves and (*stage.leaves, *(first.earlier.leaves or ())))
            )
            stage = replace(stage, passes=[first.last, *stage.passes[1:]])
        result.append(stage)
    return result


def verify(module: ir.Module, when: str) -> None:
    """Raise a `CompileError` if any operation, MLIR's or ours, is malformed. `when` goes into the message."""
    _verify_upstream(module, when)
    check_operations(all_operations(module), when)


def _verify_upstream(module: ir.Module, when: str) -> None:
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise CompileError(f"the IR is not valid {when}: {error}") from None
