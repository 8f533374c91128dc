"""The stages, in order."""

from dataclasses import replace
from functools import partial

from stepwell.errors import InputError
from stepwell.graph.choices import Choices
from stepwell.graph.form_kernels import Tuning, plain_passes, tuned_passes
from stepwell.graph.preferences import has_cpu_schedules
from stepwell.ir.stage import ModulePass, Stage, opened
from stepwell.options import OPT_LEVELS
from stepwell.targets import Abilities, Target
from stepwell.to_linalg.apply_transforms import apply_transforms
from stepwell.to_linalg.convert import convert_to_linalg

_ON_TENSORS = ("func", "linalg", "tensor", "arith", "math", "scf", "stepwell")


def stages(
    target: Target, opt_level: int, without: str = "", precision: str = "source", choices: Choices | None = None
) -> list[Stage]:
    """List a target's stages and passes. `without` names one technique to leave out, to measure what it gives."""
    target = target.without(without) if without else target
    accelerator = Abilities.of(target).accelerator
    device = "cpu" if accelerator else target.device
    tuning = Tuning(opt_level, precision, without, choices or Choices())
    graph_passes = tuned_passes(device, target.preferences, tuning, accelerator) if opt_level else plain_passes(device)
    rounds_factors = bool(accelerator) or not has_cpu_schedules(target.preferences)
    to_linalg = [
        ModulePass("apply-transforms", partial(apply_transforms, rounds_factors=rounds_factors)),
        ModulePass("convert-to-linalg", partial(convert_to_linalg, rounds_factors=rounds_factors)),
    ]
    return [
        Stage("input", [], None),
        Stage("linalg", to_linalg, _ON_TENSORS),
        Stage("kernels", graph_passes, _ON_TENSORS),
        *_target_stages(target, opt_level),
    ]


def _target_stages(target: Target, opt_level: int) -> list[Stage]:
    """List the stages after `kernels`, showing `tiles` as a stage only if it exists at every `opt_level`."""
    names = {tuple(stage.name for stage in opened(target.stages(level))) for level in OPT_LEVELS}
    return opened(target.stages(opt_level)) if len(names) == 1 else list(target.stages(opt_level))


def stage_names(target: Target) -> list[str]:
    return [stage.name for stage in stages(target, opt_level=0)] + list(target.listings)


def stage_numbers(target: Target) -> dict[str, int]:
    """Number the stages for their dumps. One that a `StagedPass` opens shares the number of the stage after it."""
    own = target.stages(0)
    inner = {stage.name for stage in opened(own)} - {stage.name for stage in own}
    names = stage_names(target)
    return {name: sum(other not in inner for other in names[:place]) for place, name in enumerate(names)}


def remaining(every: list[Stage], stage: str, step: str) -> list[Stage]:
    """List the work that is left for a dump of a stage, or for one taken after the pass `step` of the next stage.

    A finished stage comes first with no passes, so that it is still checked.
    """
    names = [other.name for other in every]
    if stage not in names:
        raise InputError(f"a dump of stage `{stage}` cannot be compiled; the stages that can are {', '.join(names)}")
    done, *rest = every[names.index(stage) :]
    if not step:
        return [replace(done, passes=[]), *rest]
    steps = [other.name for other in rest[0].passes] if rest else []
    if step not in steps:
        raise InputError(f"no pass `{step}` follows stage `{stage}`; those that do are {', '.join(steps)}")
    return [replace(rest[0], passes=rest[0].passes[steps.index(step) + 1 :]), *rest[1:]]
