"""For a target that takes over at the `vector` stage: write each kernel by a schedule of the target's own."""

from collections.abc import Callable

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.function import Function, Opaque
from stepwell.ir.loops.reader import read
from stepwell.lowering.choose_schedules import unscheduled_kernels
from stepwell.lowering.description import Core
from stepwell.lowering.emit.kernel import Schedule, replace_kernel
from stepwell.lowering.emit.tile_vectors import vectorize_tiles
from stepwell.lowering.schedules.attribute import SCHEDULE
from stepwell.lowering.schedules.families import default_fields, family_of
from stepwell.lowering.schedules.fields import Fields


def shared_schedule(kernel: Function, core: Core) -> Schedule:
    """The schedule that the CPU target would choose for a kernel."""
    schedule = _default_schedule(kernel, core)
    assert schedule, "only a kernel with no core gets plain loops"
    return schedule


def _default_schedule(kernel: Function, core: Core | None) -> Schedule | None:
    family = family_of(kernel, core)
    return family.schedule(Fields(kernel.name, default_fields(family)))


def schedule_kernels(
    module: ir.Module, core: Core | None, choose: Callable[[Function, Core], Schedule] = shared_schedule
) -> None:
    """Give each kernel the schedule that `choose` returns. Scans, scatters and sorts get the shared loops.

    With no description, linalg operations stay as they are, and become plain loops after bufferization.
    """
    for func in unscheduled_kernels(module):
        kernel = read(func)
        if SCHEDULE in func.attributes:
            raise InputError(f"kernel {kernel.name} has a `{SCHEDULE}`, but this target chooses its schedules itself")
        is_shared = core is None or isinstance(kernel.nodes[0], Opaque)
        schedule = choose(kernel, core) if core and not is_shared else _default_schedule(kernel, core)
        written = replace_kernel(func, kernel, schedule, {"stepwell.tiles": schedule.describe()} if schedule else {})
        if core:
            vectorize_tiles(written, core)
