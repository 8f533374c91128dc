"""`compile`, `compile_generator` and `lower`. They load the compiler late, so that a worker can start meanwhile."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from stepwell.driver.workers.pool import warm_up
from stepwell.options import Options
from stepwell.runtime.program import Program

if TYPE_CHECKING:
    from stepwell.driver.compilation import Progress
    from stepwell.driver.workers.lowering import Settings
    from stepwell.frontends.model import Model
    from stepwell.generation.generator import Generator


@dataclass(frozen=True, repr=False)
class Lowered:
    """One stage of a model. `str()` gives its text."""

    stage: str
    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"<stage {self.stage}: {len(self.text.splitlines())} lines>"


def compile(source: Any, example_inputs: Any = None, target: str = "cpu", **options: Any) -> Program:
    """Compile a model, with a snapshot of its weights. `docs/usage.md` lists the sources and the options."""
    parsed = Options.parse(options)
    warm_up()
    from stepwell.driver.compilation import compile_model

    return Program(compile_model(*_imported(source, example_inputs, target, parsed)), parsed.threads)


def _imported(source: Any, example_inputs: Any, target: str, options: Options) -> tuple["Model", "Settings"]:
    """The model, and the settings to compile it with, which are tuned if the options ask."""
    from stepwell.driver.compilation import settings_for
    from stepwell.frontends.sources import import_model
    from stepwell.targets import find_target

    find_target(target)
    model = import_model(source, example_inputs, options)
    settings = settings_for(model, target, options)
    if options.tune is None:
        return model, settings
    from stepwell.driver.progress_bar import progress_bar
    from stepwell.driver.tuning.tune import example_calls, schedules_for

    with progress_bar() as progress:
        calls = functools.partial(example_calls, example_inputs)
        return model, replace(settings, schedules=schedules_for(model, target, options, calls, progress))


def compile_generator(
    model: Any, target: str = "cpu", *, context: int | None = None, tokenizer: Any = None, **options: Any
) -> "Generator":
    """Compile a causal language model of transformers, or its name or folder. `docs/generation.md` has the rest."""
    from stepwell.driver.compilation import Progress
    from stepwell.driver.progress_bar import progress_bar

    parsed = Options.parse(options)
    with nullcontext(Progress()) if parsed.tune is None else progress_bar() as progress:
        return generator_of(model, target, context, tokenizer, parsed, progress)


def generator_of(
    model: Any, target: str, context: int | None, tokenizer: Any, options: Options, progress: "Progress"
) -> "Generator":
    """`compile_generator` for the command, which shows the progress."""
    from stepwell.frontends.sources import needing_extra
    from stepwell.targets import find_target

    find_target(target)
    with needing_extra("generation"):
        from stepwell.generation.compiling import build_generator
    return build_generator(model, target, context, tokenizer, options, progress)


def lower(source: Any, example_inputs: Any = None, target: str = "cpu", to: str = "linalg", **options: Any) -> Lowered:
    """Compile a model as far as the stage `to`, or export it with `to="stablehlo"`."""
    parsed = Options.parse(options)
    warm_up()
    from stepwell.driver.compilation import check_stage, stage_text

    check_stage(target, to)
    return Lowered(to, stage_text(*_imported(source, example_inputs, target, parsed), to))
