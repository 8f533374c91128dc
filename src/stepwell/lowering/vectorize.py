"""Turn every kernel into loops over vectors.

A tiled kernel has its linalg operations replaced, and a product among them becomes a loop over `vector.contract`. A
kernel of any other family is written here, as its schedule says.
"""

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.reader import KERNEL, read
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir.context import functions, name_of
from stepwell.lowering.choose_schedules import choose_schedule
from stepwell.lowering.description import Core
from stepwell.lowering.emit.kernel import replace_kernel
from stepwell.lowering.emit.tile_vectors import vectorize_tiles
from stepwell.lowering.schedules.attribute import (
    APPLIED,
    checksum,
    has_loops,
    is_edited,
    refuse_late_edits,
    schedule_of,
    set_schedule,
    untiled_name,
)
from stepwell.lowering.schedules.families import checked_schedule, family_of
from stepwell.lowering.tile import tile_kernel


def vectorize(module: ir.Module, core: Core | None) -> None:
    _tile_edited_kernels_again(module, core)
    by_name = {name_of(func): func for func in functions(module)}
    for func in kernels(module):
        if untiled := by_name.get(untiled_name(func)):
            if APPLIED not in func.attributes:
                raise InputError(f"kernel {name_of(func)} is tiled, and needs the `{APPLIED}` that it was written with")
            untiled.erase()
        if not has_loops(func):
            kernel = read(func)
            schedule = checked_schedule(family_of(kernel, core), schedule_of(func))
            func = replace_kernel(func, kernel, schedule, {APPLIED: checksum(func)})
        if core and APPLIED in func.attributes:
            vectorize_tiles(func, core)


def _tile_edited_kernels_again(module: ir.Module, core: Core | None) -> None:
    refuse_late_edits(module)
    by_name = {name_of(func): func for func in functions(module)}
    for func in filter(is_edited, kernels(module)):
        name, untiled = name_of(func), by_name[untiled_name(func)]
        untiled.attributes["sym_name"], untiled.attributes[KERNEL] = ir.StringAttr.get(name), ir.UnitAttr.get()
        set_schedule(untiled, schedule_of(func).values)
        for query in by_name.keys() & {f"{name}_tiles", f"{name}_fine"}:
            by_name[query].erase()
        func.erase()
        choose_schedule(untiled, core)
        tile_kernel(untiled, core)
