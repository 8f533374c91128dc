"""The `kernels` stage: the shared passes, in order."""

from collections.abc import Callable

from torch_mlir import ir

from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.graph.group_kernels import group_kernels
from stepwell.graph.hoist_weights import hoist_weights
from stepwell.graph.lay_out import lay_out
from stepwell.graph.outline import Outliner, separate_outputs
from stepwell.graph.pack_weights import pack_weights
from stepwell.graph.preferences import Preferences
from stepwell.graph.simplify import simplify
from stepwell.graph.widen_sums import widen_sums
from stepwell.ir.function import Function, Node
from stepwell.ir.rewriting import rewrite_hosts


def form_tuned_kernels(module: ir.Module, device: str, preferences: Preferences) -> None:
    def optimize(main: Function) -> list[Function]:
        simplify(main)
        fuse_elementwise(main)
        lay_out(main, preferences)
        pack_weights(main, preferences)  # after layout, which decides the loop that the panels run along
        return [main, hoist_weights(main)]

    rewrite_hosts(module, optimize)
    _outline(module, device, lambda function: group_kernels(function, preferences))


def form_plain_kernels(module: ir.Module, device: str) -> None:
    """One kernel for each operation, just as the front end left it."""

    def widen(main: Function) -> list[Function]:
        widen_sums(main)
        return [main]

    rewrite_hosts(module, widen)
    _outline(module, device, lambda function: [[node] for node in function.nodes])


def _outline(module: ir.Module, device: str, group: Callable[[Function], list[list[Node]]]) -> None:
    outliner = Outliner(module, device)

    def outline(function: Function) -> list[Function]:
        separate_outputs(function)
        outliner.outline(function, group(function))
        return [function]

    rewrite_hosts(module, outline)
