"""The families of a GPU's kernels. Each lists all the schedules that are legal for a kernel, with the default first."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.errors import CompileError
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import Attention
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import Function, Opaque
from stepwell.ir.loops.nest import shared_rows
from stepwell.lowering.emit import math_functions
from stepwell.lowering.schedules.families import kernel_nests
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.targets.gpu.attention.loops import AttentionLoops
from stepwell.targets.gpu.attention.rows import attention_row_schedules
from stepwell.targets.gpu.attention.tiled import tiled_schedules
from stepwell.targets.gpu.code import ThreadSchedule
from stepwell.targets.gpu.contraction.product import product_of
from stepwell.targets.gpu.contraction.schedule import contraction_schedules
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.expansions import expansion_of
from stepwell.targets.gpu.points import PointSchedule, point_schedules
from stepwell.targets.gpu.rows import row_schedules


@dataclass(frozen=True)
class GpuFamily:
    """One kernel, as a member of its family."""

    name: str
    schedules: Sequence[ThreadSchedule]

    def choose(self) -> dict[str, Field]:
        return dict(self.schedules[0].describe())

    def schedule(self, fields: Fields) -> ThreadSchedule:
        return self.schedules[fields.pick([schedule.describe() for schedule in self.schedules])]


def family_of(kernel: Function, gpu: Gpu, is_tuned: bool) -> GpuFamily:
    if isinstance(node := kernel.nodes[0], Opaque):
        return GpuFamily(node.name.removeprefix("stepwell."), [expansion_of(node, gpu)])
    if attention := Attention.in_kernel(kernel):
        loops = AttentionLoops.of(attention)
        if not attention.has_few_queries and (tilings := tiled_schedules(loops, gpu)):
            return GpuFamily("attention-tiles", tilings)
        return GpuFamily("attention-rows", attention_row_schedules(loops, kernel.returned(), gpu))
    nests = kernel_nests(kernel)
    rows = shared_rows(nests) if is_tuned or len(nests) > 1 else None
    nests = [nest.with_expressions(math_functions.expand(nest.expressions)) for nest in nests]
    if rows is not None and all(idioms.reduced_term(nest.update) for nest in nests if nest.update):
        return GpuFamily("row-groups", row_schedules(nests, rows, kernel.returned(), gpu))
    if len(nests) != 1:
        raise CompileError(f"no schedule fits kernel {kernel.name}: its operations do not share their rows")
    nest = nests[0].coalesced()
    if not nest.parallel:
        nest = nest.with_loops((1, *nest.sizes), 1, poly.counters(len(nest.sizes), 1))
    if not is_tuned:
        return GpuFamily("points", [PointSchedule.plain(nest)])
    if (product := product_of(nest, gpu)) and (schedules := contraction_schedules(product, gpu)):
        return GpuFamily("block-tiles", schedules)
    return GpuFamily("points", point_schedules(nest, gpu))
