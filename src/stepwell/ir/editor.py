"""Run passes on a module. Graph passes in a row share one reading of `main`, which is written back once."""

from torch_mlir import ir

from stepwell.ir.loops.function import Function
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts, replace_function
from stepwell.ir.mlir import marks
from stepwell.ir.mlir.context import to_bytecode
from stepwell.ir.stage import GraphPass, OutliningPass, Pass, verify


class Editor:
    def __init__(self, module: ir.Module) -> None:
        if last_pass := marks.mark(module, marks.PASS):  # a dump from within a stage, which no stage has checked
            verify(module, f"after pass `{last_pass}`")
        self._module = module
        self._views: list[Function] = []  # `main`, and what the passes put beside it

    def apply(self, step: Pass) -> None:
        if isinstance(step, GraphPass):
            beside = step.run(self._main())
            self._views += [beside] if beside else []
        elif isinstance(step, OutliningPass):
            step.run(self._main(), self._module)
        else:
            step.run(self.module())

    def _main(self) -> Function:
        self._views = self._views or [read(hosts(self._module)[0])]
        return self._views[0]

    def module(self) -> ir.Module:
        if self._views:
            replace_function(hosts(self._module)[0], self._views)
            self._views = []
        return self._module

    def snapshot(self) -> ir.Module:
        """A copy of the IR as it stands. Taking one does not change what later passes see."""
        copy = ir.Module.parse(to_bytecode(self._module))
        if self._views:
            replace_function(hosts(copy)[0], self._views)
        return copy
