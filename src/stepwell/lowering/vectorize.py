"""Turn every kernel into loops over vectors.

A tiled kernel has its linalg operations replaced, and a product among them becomes a loop over `vector.contract`. A
kernel of any other family is written here, as its schedule says.
"""

from torch_mlir import ir

from stepwell.ir.loops.reader import KERNEL, read
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir.context import functions
from stepwell.lowering.description import Core
from stepwell.lowering.emit.kernel import replace_kernel
from stepwell.lowering.emit.tile_vectors import vectorize_tiles
from stepwell.lowering.schedules.attribute import (
    APPLIED,
    SCHEDULE,
    checksum,
    has_loops,
    is_edited,
    name_of,
    schedule_of,
    untiled_name,
)
from stepwell.lowering.schedules.families import checked_schedule, family_of
from stepwell.lowering.tile import tile_kernel


def vectorize(module: ir.Module, core: Core | None) -> None:
    _tile_edited_kernels_again(module, core)
    by_name = {name_of(func): func for func in functions(module)}
    for func in kernels(module):
        if untiled := by_name.get(untiled_name(func)):
            untiled.erase()
        if not has_loops(func):
            kernel = read(func)
            schedule = checked_schedule(family_of(kernel, core), schedule_of(func))
            func = replace_kernel(func, kernel, schedule, {APPLIED: checksum(func)})
        if core and APPLIED in func.attributes:
            vectorize_tiles(func, core)


def _tile_edited_kernels_again(module: ir.Module, core: Core | None) -> None:
    by_name = {name_of(func): func for func in functions(module)}
    for func in filter(is_edited, kernels(module)):
        name, untiled = name_of(func), by_name[untiled_name(func)]
        untiled.attributes["sym_name"], untiled.attributes[KERNEL] = ir.StringAttr.get(name), ir.UnitAttr.get()
        untiled.attributes[SCHEDULE] = func.attributes[SCHEDULE]
        by_name[f"{name}_tiles"].erase()
        func.erase()
        tile_kernel(untiled, core)
