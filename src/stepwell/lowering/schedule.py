"""The `vector` stage: give each kernel the schedule of its family."""

from collections.abc import Callable

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import Attention
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import Function, Generic, Node, Opaque
from stepwell.ir.loops.nest import Nest, nests_of, shared_rows
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import kernels
from stepwell.lowering.description import SCALAR, Core
from stepwell.lowering.emit import vector_math
from stepwell.lowering.emit.accumulate import is_float_sum
from stepwell.lowering.emit.attention import AttentionSchedule
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.expansions import expansion_of
from stepwell.lowering.emit.kernel import MULTIPLIES, Schedule, write_query, write_scheduled
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.emit.rows import ElementwiseSchedule, RowSchedule
from stepwell.lowering.schedules.tiling import choose_tiling


def kernel_nests(kernel: Function) -> list[Nest]:
    """There are several only where operations that share their rows were fused."""
    return [nest for nest in nests_of(kernel) if isinstance(nest, Nest)]


def with_vector_math(nest: Nest, core: Core) -> Nest:
    """Replace `exp` and the like by arithmetic that vectorizes."""
    return nest.with_expressions(vector_math.expand(nest.values + nest.update + nest.init, core))


def shared_schedule(kernel: Function, core: Core) -> Schedule:
    """The CPU target's choice."""
    if attention := Attention.in_kernel(kernel):
        return AttentionSchedule(attention, core)
    nests = kernel_nests(kernel)
    rows = shared_rows(nests, of_tables=True)
    nests = [with_vector_math(nest, core) for nest in nests]
    if rows is not None:
        return RowSchedule(nests, rows, kernel.returned(), core)
    if len(nests) != 1:
        raise CompileError(f"no schedule fits kernel {kernel.name}: its operations do not share their rows")
    nest = nests[0].coalesced()
    if not nest.update:
        return ElementwiseSchedule(Lines.of(nest, core), core)
    if not nest.parallel:
        nest = nest.with_loops((1, *nest.sizes), 1, poly.counters(len(nest.sizes), 1))
    return RegisterSchedule(nest, choose_tiling(nest, core), core)


def _multiplies_floats(node: Node) -> bool:
    return isinstance(node, Generic) and bool(idioms.factors(node.body)) and is_float_sum(node.body)


def schedule_kernels(
    module: ir.Module, core: Core | None, choose: Callable[[Function, Core], Schedule] = shared_schedule
) -> None:
    """Give each kernel the schedule that `choose` returns. Scans, scatters and sorts get the shared loops.

    With no description, linalg operations stay as they are, and become plain loops after bufferization.
    """
    for func in kernels(module):
        kernel = read(func)
        with ir.InsertionPoint(func), func.location:
            if isinstance(kernel.nodes[0], Opaque):
                write_scheduled(kernel, expansion_of(kernel.nodes[0], core or SCALAR))
            elif core:
                if any(map(_multiplies_floats, kernel.nodes)):
                    kernel.attributes[MULTIPLIES] = ir.UnitAttr.get()
                write_scheduled(kernel, choose(kernel, core))
            else:
                write_query(f"{kernel.name}_tiles", kernel.symbols, [1])
                continue
        func.erase()
