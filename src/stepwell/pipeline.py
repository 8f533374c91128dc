"""The stages, in order."""

from collections.abc import Iterator

from torch_mlir import ir

from stepwell.frontends.convert import convert_to_linalg
from stepwell.graph.form_kernels import form_plain_kernels, form_tuned_kernels
from stepwell.ir.stage import Stage
from stepwell.targets import Target

_ON_TENSORS = ("func", "linalg", "tensor", "arith", "math", "scf", "stepwell")


def stages(target: Target, opt_level: int) -> list[Stage]:
    def form_kernels(module: ir.Module) -> None:
        if opt_level:
            form_tuned_kernels(module, target.device, target.preferences)
        else:
            form_plain_kernels(module, target.device)

    return [
        Stage("input", lambda module: None, None),
        Stage("linalg", convert_to_linalg, _ON_TENSORS),
        Stage("kernels", form_kernels, _ON_TENSORS),
        *target.stages(opt_level),
    ]


def stage_names(target: Target) -> list[str]:
    return [stage.name for stage in stages(target, opt_level=0)] + list(target.listings)


def remaining(module: ir.Module, target: Target, opt_level: int) -> Iterator[Stage]:
    """The stages from the one that a module records onward, or else from `input`. That one is only checked."""
    every = stages(target, opt_level)
    marks = module.operation.attributes
    first = [stage.name for stage in every].index(marks["stepwell.stage"].value) if "stepwell.stage" in marks else 0
    yield Stage(every[first].name, lambda module: None, every[first].leaves)
    yield from every[first + 1 :]
