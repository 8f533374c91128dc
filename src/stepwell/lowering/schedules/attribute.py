"""The attribute in which a kernel holds its schedule, and the mark that tells whether it was edited after its use."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.function import DEVICE
from stepwell.ir.loops.reader import is_kernel
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations, functions, name_of, position
from stepwell.lowering.schedules.fields import Field, Fields

SCHEDULE = "stepwell.schedule"
APPLIED = "stepwell.applied"  # on a kernel whose loops are written: a checksum of the schedule that they follow
GRID = "stepwell.grid"  # on a GPU's kernel whose loops are written: what the runtime must know to launch it
_UNTILED = "_untiled"  # ends the name of the function that a tiled kernel was made from, which stays until `vectorize`


def schedule_of(func: Any) -> Fields:
    """A kernel's fields. Before `choose-schedules` it has only those that override the choice."""
    attribute = func.attributes.get(SCHEDULE, ir.DictAttr.get({}))
    if not isinstance(attribute, ir.DictAttr):
        raise InputError(f"the `{SCHEDULE}` of kernel {name_of(func)} must be a dictionary, not {attribute}")
    return Fields.of_attributes(name_of(func), {entry.name: entry.attr for entry in attribute})


def set_schedule(func: Any, fields: Mapping[str, Field]) -> None:
    func.attributes[SCHEDULE] = build.attribute(dict(fields))


def checksum(func: Any) -> str:
    return hashlib.sha256(str(func.attributes.get(SCHEDULE)).encode()).hexdigest()[:8]


def is_edited(func: Any) -> bool:
    """Whether a kernel's loops follow another schedule than the one that it now holds."""
    return APPLIED in func.attributes and getattr(func.attributes[APPLIED], "value", "") != checksum(func)


def untiled_name(func: Any) -> str:
    return name_of(func) + _UNTILED


def applied_schedules(module: ir.Module) -> dict[str, dict[str, Field]]:
    """The schedule of each kernel whose loops are written."""
    return {name_of(op): schedule_of(op).values for op in module.body.operations if APPLIED in op.attributes}


def refuse_late_edits(module: ir.Module) -> None:
    """A schedule that is changed after stage `tiles` would have no effect."""
    names = {name_of(func) for func in functions(module)}
    for op in module.body.operations:
        if is_edited(op) and untiled_name(op) not in names:
            raise _too_late(name_of(op))


def refuse_stray_schedules(module: ir.Module) -> None:
    """A schedule on anything but a kernel would have no effect."""
    for op in all_operations(module):
        if SCHEDULE in op.attributes and not is_kernel(op) and APPLIED not in op.attributes:
            raise InputError(
                f"{position(op.location)}: `{op.name}` has a `{SCHEDULE}`, which only the function of a kernel can "
                "have: use the option 'schedules', or edit a dump of stage `kernels`"
            )


def override_schedules(module: ir.Module, overrides: Mapping[str, Mapping[str, Field]]) -> list[str]:
    """Put fields on the kernels that they name, over any that those have. Return the names that no kernel has."""
    found = {name_of(op): op for op in module.body.operations if is_kernel(op)}
    for name, fields in overrides.items():
        if func := found.get(name):
            if DEVICE in func.attributes:
                raise InputError(f"kernel {name} runs on an accelerator, which has no schedules that can be changed")
            if has_loops(func) and APPLIED not in func.attributes:
                raise _too_late(name)
            set_schedule(func, schedule_of(func).values | dict(fields))
    return [name for name in overrides if name not in found]


def has_loops(func: Any) -> bool:
    """Whether a kernel is past its linalg form, and so takes pieces, has a grid or has the calling convention."""
    marks = func.attributes.get("arg_attrs")
    return marks is None or GRID in func.attributes or any("stepwell.first" in argument for argument in marks)


def _too_late(kernel: str) -> InputError:
    return InputError(
        f"the schedule of kernel {kernel} cannot change, since this dump already holds its vector loops: "
        "start from the model, or from a dump of stage `tiles` or an earlier one"
    )
