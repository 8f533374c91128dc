"""The `kernels` stage: the shared passes, in order."""

from collections.abc import Callable

from torch_mlir import ir

from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.graph.group_kernels import group_kernels
from stepwell.graph.hoist_weights import hoist_weights, lift_from_regions
from stepwell.graph.lay_out import lay_out
from stepwell.graph.outline import Outliner, separate_outputs
from stepwell.graph.pack_weights import pack_weights
from stepwell.graph.preferences import Preferences
from stepwell.graph.scatter_in_place import scatter_in_place
from stepwell.graph.simplify import simplify
from stepwell.graph.transpose_operands import transpose_operands
from stepwell.graph.widen_sums import widen_sums
from stepwell.ir.function import Function, Node, regions_of
from stepwell.ir.rewriting import rewrite_hosts


def form_tuned_kernels(module: ir.Module, device: str, preferences: Preferences) -> None:
    def optimize(function: Function) -> None:
        lift_from_regions(function, optimize)
        simplify(function)
        fuse_elementwise(function)
        lay_out(function, preferences)
        transpose_operands(function, preferences)
        pack_weights(function, preferences)  # after layout, which decides the loop that the panels run along

    def hoist(main: Function) -> list[Function]:
        optimize(main)
        return [main, hoist_weights(main)]

    def group(function: Function) -> list[list[Node]]:
        scatter_in_place(function)
        return group_kernels(function, preferences)

    rewrite_hosts(module, hoist)
    _outline(module, device, group)


def form_plain_kernels(module: ir.Module, device: str) -> None:
    """One kernel for each operation, just as the front end left it."""

    def group(function: Function) -> list[list[Node]]:
        widen_sums(function)
        return [[node] for node in function.nodes]

    _outline(module, device, group)


def _outline(module: ir.Module, device: str, group: Callable[[Function], list[list[Node]]]) -> None:
    outliner = Outliner(module, device)

    def outline(function: Function) -> list[Function]:
        separate_outputs(function)
        for node in function.nodes:
            for region in regions_of(node):
                outline(region)
        outliner.outline(function, group(function))
        return [function]

    rewrite_hosts(module, outline)
