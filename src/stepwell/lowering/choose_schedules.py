"""Write each kernel's whole schedule on it, as the attribute `stepwell.schedule`.

func.func @contraction_0(...) attributes {stepwell.schedule = {rows = 4}}
func.func @contraction_0(...) attributes {stepwell.schedule = {family = "register-tiles", rows = 4, columns = 16, ...}}

A field that the kernel already has, from the option `schedules` or an edited dump, overrides the choice.
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir.context import name_of
from stepwell.lowering.description import Core
from stepwell.lowering.schedules.attribute import has_loops, schedule_of, set_schedule
from stepwell.lowering.schedules.families import Family, checked_schedule, default_fields, family_of
from stepwell.lowering.schedules.fields import Fields


def choose_schedules(module: ir.Module, core: Core | None) -> None:
    for func in unscheduled_kernels(module):
        choose_schedule(func, core)


def choose_schedule(func: Any, core: Core | None) -> None:
    complete_schedule(func, family_of(read(func), core))


def complete_schedule(func: Any, family: Family[Any]) -> None:
    """Give a kernel the fields that it lacks, from its family's defaults."""
    overrides = schedule_of(func).values
    fields = Fields(name_of(func), overrides, default_fields(family))
    if overrides:
        checked_schedule(family, fields)  # which makes the defaults suit the overrides
    set_schedule(func, fields.values)


def unscheduled_kernels(module: ir.Module) -> list[Any]:
    """The kernels that are still linalg operations on whole tensors."""
    return [func for func in kernels(module) if not has_loops(func)]
