"""What the driver does differently for a module that has a script, or kernels that run as written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError, UnsupportedError
from stepwell.ir.mlir import build, marks
from stepwell.ir.mlir.context import name_of, position
from stepwell.ir.mlir.marks import mark
from stepwell.ir.stage import Stage
from stepwell.ir.written.kernels import DIALECTS, NAME_PREFIX, written_kernels
from stepwell.ir.written.scripts import script_operations, take_script
from stepwell.runtime.artifact import Artifact
from stepwell.to_linalg.linalg.convert import DIALECT
from stepwell.to_linalg.linalg.own_form import OWN_FORM

SCRIPT = "script"  # as a technique to leave out


def place_script(module: ir.Module, without: str) -> None:
    """Make sure that the module's script will run, or else drop it or refuse it."""
    if without == SCRIPT:
        take_script(module)
    stage, step = mark(module, marks.STAGE) or "input", mark(module, marks.PASS)
    if not script_operations(module) or (stage, step) == ("input", ""):
        return
    if (stage, step) != ("linalg", ""):
        raise InputError(
            "this dump is past the point where a script applies: "
            "give the model, or a dump of the whole stage `input` or `linalg`"
        )
    if written_kernels(module):
        raise InputError("this dump has kernels that run as written already: give the script with the source")
    module.operation.attributes[marks.STAGE] = build.attribute("input")
    module.operation.attributes[DIALECT] = build.attribute(OWN_FORM)


def written_names(artifact: Artifact) -> list[str]:
    """The names of the kernels that a compiled program launches, and that run as written."""
    names = dict.fromkeys(launch.kernel for launch in artifact.main.launches)
    return [name for name in names if name.startswith(NAME_PREFIX)]


def refuse_written(module: ir.Module, why: str) -> None:
    for func in written_kernels(module):
        raise UnsupportedError(f"{position(func.location)}: the loops or vectors here run as written, so they {why}")


def check_written(module: ir.Module, stages: Sequence[Stage], target: str, precision: str) -> None:
    """Refuse a target or a precision that cannot be had for kernels that run as written."""
    if not any(step.name == "distribute-forall" for stage in stages for step in stage.passes):
        refuse_written(module, f"need a CPU's stages, which the target {target} does not have")
    if precision != "source":
        refuse_written(module, f"keep their own types, and cannot have precision={precision!r}")


def refuse_overrides(module: ir.Module, overrides: Mapping[str, Any]) -> None:
    for name in (name_of(func) for func in written_kernels(module)):
        if name in overrides:
            raise InputError(f"kernel {name} runs as written, so it has no schedule: change its script or its loops")


def admitting_written(stage: Stage, module: ir.Module) -> Stage:
    """The stage, which also leaves what a kernel that runs as written has there, if the module has such a kernel."""
    if not stage.leaves or "func" not in stage.leaves or not written_kernels(module):
        return stage
    # On buffers, the index dialect has already become llvm, between casts.
    extra = DIALECTS if "tensor" in stage.leaves else ("builtin.unrealized_conversion_cast",)
    return replace(stage, leaves=(*stage.leaves, *extra))
