"""Run passes on a module. Graph passes in a row share one reading of `main` and of each layer, written back once."""

from torch_mlir import ir

from stepwell.ir.loops.function import Function
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts, layers, replace_function
from stepwell.ir.mlir import marks
from stepwell.ir.mlir.context import to_bytecode
from stepwell.ir.stage import GraphPass, OutliningPass, Pass, verify


class Editor:
    def __init__(self, module: ir.Module) -> None:
        if last_pass := marks.mark(module, marks.PASS):  # a dump from within a stage, which no stage has checked
            verify(module, f"after pass `{last_pass}`")
        self._module = module
        self._views: list[list[Function]] = []  # `main` and each layer, followed by what the passes put beside it

    def apply(self, step: Pass) -> None:
        if not isinstance(step, GraphPass | OutliningPass):
            step.run(self.module())
            return
        self._views = self._views or [[read(func)] for func in _graphs(self._module)]
        for views in self._views:
            if isinstance(step, OutliningPass):
                step.run(views[0], self._module)
            elif beside := step.run(views[0]):
                views.append(beside)

    def module(self) -> ir.Module:
        self._write_views(self._module)
        self._views = []
        return self._module

    def snapshot(self) -> ir.Module:
        """A copy of the IR as it stands. Taking one does not change what later passes see."""
        copy = ir.Module.parse(to_bytecode(self._module))
        self._write_views(copy)
        return copy

    def _write_views(self, module: ir.Module) -> None:
        for func, views in zip(_graphs(module), self._views) if self._views else ():
            replace_function(func, views)


def _graphs(module: ir.Module) -> list[ir.Operation]:
    return [hosts(module)[0], *layers(module)]
