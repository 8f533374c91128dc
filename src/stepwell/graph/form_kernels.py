"""The `kernels` stage: the shared passes, in order."""

from collections.abc import Callable
from functools import partial

from torch_mlir import ir

from stepwell.graph.accelerator import Accelerator
from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.graph.group_kernels import group_kernels
from stepwell.graph.hoist_weights import hoist_weights, lift_from_regions
from stepwell.graph.integer_products import integer_products
from stepwell.graph.lay_out import lay_out
from stepwell.graph.offload import offload
from stepwell.graph.outline import Outliner, separate_outputs
from stepwell.graph.pack_weights import pack_weights
from stepwell.graph.preferences import Preferences
from stepwell.graph.scatter_in_place import scatter_in_place
from stepwell.graph.simplify import simplify
from stepwell.graph.transpose_operands import transpose_operands
from stepwell.graph.widen_sums import widen_sums
from stepwell.ir.function import Function, Node, regions_of
from stepwell.ir.rewriting import rewrite_hosts
from stepwell.ir.stage import GraphPass, ModulePass, Pass


def tuned_passes(
    device: str, preferences: Preferences, without: str = "", accelerator: Accelerator | None = None
) -> list[Pass]:
    """`without` may leave out "fusion" or "layout", to measure what it gives."""
    fusion = [GraphPass("fuse-elementwise", fuse_elementwise)]
    layout = [
        GraphPass("lay-out", partial(lay_out, preferences=preferences)),
        GraphPass("transpose-operands", partial(transpose_operands, preferences=preferences)),
        # After layout, which decides the loop that the panels run along.
        GraphPass("pack-weights", partial(pack_weights, preferences=preferences)),
    ]
    optimizations = [GraphPass("simplify", simplify)]
    if getattr(preferences, "multiplies_bytes", False):
        optimizations.append(GraphPass("integer-products", integer_products))
    optimizations += [*fusion * (without != "fusion"), *layout * (without != "layout")]

    def optimize(region: Function) -> None:
        lift_from_regions(region, optimize)
        for step in optimizations:
            step.run(region)

    def group(function: Function) -> list[list[Node]]:
        groups = [[node] for node in function.nodes] if without == "fusion" else group_kernels(function, preferences)
        return scatter_in_place(function, groups, over_inputs=device == "cpu" and function.name == "main")

    return [
        *([ModulePass("offload", partial(offload, accelerator=accelerator))] if accelerator else []),
        GraphPass("lift-from-regions", partial(lift_from_regions, optimize=optimize)),
        *optimizations,
        GraphPass("hoist-weights", hoist_weights),
        ModulePass("outline", partial(_outline, device=device, group=group)),
    ]


def plain_passes(device: str) -> list[Pass]:
    """One kernel for each operation, just as the front end left it."""

    def group(function: Function) -> list[list[Node]]:
        widen_sums(function)
        return [[node] for node in function.nodes]

    return [ModulePass("outline", partial(_outline, device=device, group=group))]


def _outline(module: ir.Module, device: str, group: Callable[[Function], list[list[Node]]]) -> None:
    outliner = Outliner(module, device)

    def outline(function: Function) -> None:
        separate_outputs(function)
        for node in function.nodes:
            for region in regions_of(node):
                outline(region)
        outliner.outline(function, group(function))

    rewrite_hosts(module, outline)
