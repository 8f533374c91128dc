"""The `vector` stage: give each kernel the schedule of its family."""

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir import poly
from stepwell.ir.function import Function, Opaque
from stepwell.ir.nest import Nest, nests_of, shared_rows
from stepwell.ir.reader import read
from stepwell.ir.rewriting import kernels
from stepwell.lowering import vector_math
from stepwell.lowering.description import SCALAR, Core
from stepwell.lowering.elementwise import Lines
from stepwell.lowering.expansions import expansion_of
from stepwell.lowering.kernel import Schedule, write_query, write_scheduled
from stepwell.lowering.register_tiles import RegisterSchedule
from stepwell.lowering.rows import ElementwiseSchedule, RowSchedule
from stepwell.lowering.tiling import choose_tiling


def schedule_kernels(module: ir.Module, core: Core | None) -> None:
    """With no description, linalg operations stay as they are, and become plain loops after bufferization."""
    for func in kernels(module):
        kernel = read(func)
        with ir.InsertionPoint(func), func.location:
            if isinstance(kernel.nodes[0], Opaque):
                write_scheduled(kernel, expansion_of(kernel.nodes[0], core or SCALAR))
            elif core:
                write_scheduled(kernel, _choose(kernel, core))
            else:
                write_query(f"{kernel.name}_tiles", kernel.symbols, [1])
                continue
        func.erase()


def _choose(kernel: Function, core: Core) -> Schedule:
    nests = [nest for nest in nests_of(kernel) if isinstance(nest, Nest)]
    rows = shared_rows(nests)
    nests = [nest.with_expressions(vector_math.expand(nest.values + nest.update + nest.init, core)) for nest in nests]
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
