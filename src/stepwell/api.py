"""`compile`, `compile_generator` and `lower`."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from stepwell.driver import compilation
from stepwell.driver.workers.lowering import Settings
from stepwell.driver.workers.pool import warm_up
from stepwell.frontends.model import Model
from stepwell.frontends.sources import import_model, needing_extra
from stepwell.generation.generator import Generator
from stepwell.options import Options
from stepwell.runtime.program import Program
from stepwell.targets import find_target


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
    find_target(target)
    warm_up()
    model = import_model(source, example_inputs, parsed)
    return Program(compilation.compile_model(model, _settings(model, example_inputs, target, parsed)), parsed.threads)


def _settings(model: Model, example_inputs: Any, target: str, options: Options) -> Settings:
    settings = compilation.settings_for(model, target, options)
    if options.tune is None:
        return settings
    from stepwell.driver.progress_bar import progress_bar
    from stepwell.driver.tuning.tune import example_calls, schedules_for

    with progress_bar() as progress:
        calls = functools.partial(example_calls, example_inputs)
        return replace(settings, schedules=schedules_for(model, target, options, calls, progress))


def compile_generator(
    model: Any, target: str = "cpu", *, context: int | None = None, tokenizer: Any = None, **options: Any
) -> Generator:
    """Compile a causal language model of transformers, or its name or folder. `docs/generation.md` has the rest."""
    return generator_of(model, target, context, tokenizer, Options.parse(options), compilation.Progress())


def generator_of(
    model: Any, target: str, context: int | None, tokenizer: Any, options: Options, progress: compilation.Progress
) -> Generator:
    """`compile_generator` for the command, which shows the progress."""
    find_target(target)
    with needing_extra("generation"):
        from stepwell.generation.compiling import build_generator
    return build_generator(model, target, context, tokenizer, options, progress)


def lower(source: Any, example_inputs: Any = None, target: str = "cpu", to: str = "linalg", **options: Any) -> Lowered:
    """Compile a model as far as the stage `to`, or export it with `to="stablehlo"`."""
    parsed = Options.parse(options)
    compilation.check_stage(target, to)
    warm_up()
    model = import_model(source, example_inputs, parsed)
    return Lowered(to, compilation.stage_text(model, _settings(model, example_inputs, target, parsed), to))
