"""The `vector` stage for a GPU: give each kernel the schedule of its family, as the code of one thread.

@name(symbols..., inputs..., outputs...)        on flat buffers, with what the runtime must know in `stepwell.grid`
"""

import json
from dataclasses import asdict

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import bytes_of
from stepwell.ir.loops.function import Function, Opaque
from stepwell.ir.loops.nest import Nest, nests_of, shared_rows
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.loops.sizes import symbol_attributes
from stepwell.ir.mlir import build
from stepwell.lowering.emit import math_functions
from stepwell.lowering.emit.code import stored_type
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.targets.gpu.code import ThreadCode, ThreadSchedule
from stepwell.targets.gpu.contraction.product import product_of
from stepwell.targets.gpu.contraction.schedule import ContractionSchedule
from stepwell.targets.gpu.contraction.tiles import choose_tiles
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.expansions import expansion_of
from stepwell.targets.gpu.extents import formula, reach_of
from stepwell.targets.gpu.points import PointSchedule
from stepwell.targets.gpu.rows import RowSchedule

GRID = "stepwell.grid"


def schedule_kernels(module: ir.Module, gpu: Gpu, is_tuned: bool) -> None:
    for func in kernels(module):
        kernel = read(func)
        with ir.InsertionPoint(func), func.location:
            _write(kernel, _choose(kernel, gpu, is_tuned), gpu)
        func.erase()


def _choose(kernel: Function, gpu: Gpu, is_tuned: bool) -> ThreadSchedule:
    if isinstance(kernel.nodes[0], Opaque):
        return expansion_of(kernel.nodes[0], gpu)
    nests = [nest for nest in nests_of(kernel) if isinstance(nest, Nest)]
    rows = shared_rows(nests) if is_tuned or len(nests) > 1 else None
    nests = [nest.with_expressions(math_functions.expand(nest.expressions)) for nest in nests]
    if rows is not None and all(idioms.reduced_term(nest.update) for nest in nests if nest.update):
        return RowSchedule(nests, rows, kernel.returned(), gpu)
    if len(nests) != 1:
        raise CompileError(f"no schedule fits kernel {kernel.name}: its operations do not share their rows")
    nest = nests[0].coalesced()
    if not nest.parallel:
        nest = nest.with_loops((1, *nest.sizes), 1, poly.counters(len(nest.sizes), 1))
    if not is_tuned:
        return PointSchedule.plain(nest)
    tiles = (product := product_of(nest, gpu)) and choose_tiles(product, gpu)
    return ContractionSchedule(tiles) if tiles else PointSchedule.tuned(nest, gpu)


def _write(kernel: Function, schedule: ThreadSchedule, gpu: Gpu) -> None:
    count, tensors = len(kernel.symbols), kernel.inputs + [view.tensor for view in kernel.outputs]
    types = [build.parse_type("index")] * count + [
        build.shaped_type("memref", [t.count], stored_type(t)) for t in tensors
    ]
    marks = [*map(symbol_attributes, kernel.symbols), *[{}] * len(kernel.inputs)]
    marks += [{"stepwell.output": ir.UnitAttr.get()}] * len(kernel.outputs)
    attributes = kernel.attributes | {"stepwell.tiles": schedule.describe(), "arg_attrs": marks}
    func = build.function(kernel.name, types, [], **attributes)
    with build.block(func.regions[0], types) as arguments:
        code = ThreadCode(
            gpu, arguments[:count], dict(zip(tensors, arguments[count:])), schedule.blocks, schedule.threads
        )
        if schedule.blocks != 0:
            schedule.emit(code)
        build.operation("func.return")
    reach = reach_of(kernel)
    grid = Kernel(
        name=kernel.name,
        blocks=formula(schedule.blocks),
        threads=schedule.threads,
        shared_bytes=code.shared_bytes,
        symbols=count,
        operand_bytes=[formula(bytes_of(tensor)) for tensor in tensors],
        outputs=len(kernel.outputs),
        reach=None if reach is None else list(map(formula, reach)),
    )
    func.attributes[GRID] = ir.StringAttr.get(json.dumps(asdict(grid)))
