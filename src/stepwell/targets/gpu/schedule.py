"""The stages `tiles` and `vector` for a GPU: choose each kernel's schedule, and write it as the code of one thread.

@name(symbols..., inputs..., outputs...)        on flat buffers, with what the runtime must know in `stepwell.grid`
"""

import json
from dataclasses import asdict

from torch_mlir import ir

from stepwell.ir.loops.expr import bytes_of
from stepwell.ir.loops.function import Function
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.sizes import symbol_attributes
from stepwell.ir.mlir import build
from stepwell.lowering.choose_schedules import complete_schedule, unscheduled_kernels
from stepwell.lowering.emit.code import stored_type
from stepwell.lowering.schedules.attribute import APPLIED, GRID, checksum, schedule_of
from stepwell.lowering.schedules.families import checked_schedule
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.targets.gpu.code import ThreadCode, ThreadSchedule
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.extents import formula, reach_of
from stepwell.targets.gpu.families import family_of


def choose_schedules(module: ir.Module, gpu: Gpu, is_tuned: bool) -> None:
    """Write every field of each kernel's schedule on it. One that it already has overrides the choice."""
    for func in unscheduled_kernels(module):
        complete_schedule(func, family_of(read(func), gpu, is_tuned))


def write_threads(module: ir.Module, gpu: Gpu, is_tuned: bool) -> None:
    """Check each kernel's schedule, and replace its linalg by the code that the schedule gives a thread."""
    for func in unscheduled_kernels(module):
        kernel = read(func)
        schedule = checked_schedule(family_of(kernel, gpu, is_tuned), schedule_of(func))
        with ir.InsertionPoint(func), func.location:
            _write(kernel, schedule, gpu, checksum(func))
        func.erase()


def _write(kernel: Function, schedule: ThreadSchedule, gpu: Gpu, applied: str) -> None:
    count, tensors = len(kernel.symbols), kernel.inputs + [view.tensor for view in kernel.outputs]
    types = [build.parse_type("index")] * count + [
        build.shaped_type("memref", [t.count], stored_type(t)) for t in tensors
    ]
    marks = [*map(symbol_attributes, kernel.symbols), *[{}] * len(kernel.inputs)]
    marks += [{"stepwell.output": ir.UnitAttr.get()}] * len(kernel.outputs)
    attributes = kernel.attributes | {APPLIED: applied, "arg_attrs": marks}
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
