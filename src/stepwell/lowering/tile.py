"""Check each kernel's schedule, and write the loops of those that are tiled for the registers.

The sizes and choices come from the attribute alone. `emit/register_tiles.py` shows the loops, and
`emit/tile_operations.py` the linalg operations inside them. The other families keep their linalg until `vectorize`.

The function that a tiled kernel was made from stays beside it, so that in a dump its schedule can still be edited.
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.reader import KERNEL, read
from stepwell.lowering.choose_schedules import unscheduled_kernels
from stepwell.lowering.description import Core
from stepwell.lowering.emit.kernel import write_scheduled
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.schedules.attribute import APPLIED, SCHEDULE, checksum, schedule_of, untiled_name
from stepwell.lowering.schedules.families import checked_schedule, family_of
from stepwell.lowering.schedules.side_by_side import SideBySideSchedule


def tile(module: ir.Module, core: Core | None) -> None:
    for func in unscheduled_kernels(module):
        tile_kernel(func, core)


def tile_kernel(func: Any, core: Core | None) -> None:
    kernel = read(func)
    schedule = checked_schedule(family_of(kernel, core), schedule_of(func))
    if isinstance(schedule, RegisterSchedule | SideBySideSchedule):
        with ir.InsertionPoint(func), func.location:
            write_scheduled(kernel, schedule, {APPLIED: checksum(func)})
        func.attributes["sym_name"] = ir.StringAttr.get(untiled_name(func))
        del func.attributes[KERNEL], func.attributes[SCHEDULE]
