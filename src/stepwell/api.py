"""`compile` and `lower`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell import driver
from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.options import Options
from stepwell.runtime.program import Program
from stepwell.targets import find_target
from stepwell.workers.pool import warm_up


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
    model = _import(source, example_inputs, parsed)
    return Program(
        driver.build(model.bytecode, target, parsed), model.signature, model.weights, model.state, parsed.threads
    )


def lower(source: Any, example_inputs: Any = None, target: str = "cpu", to: str = "linalg", **options: Any) -> Lowered:
    """Compile a model as far as the stage `to`."""
    parsed = Options.parse(options)
    driver.check_stage(target, to)
    return Lowered(to, driver.stage_text(_import(source, example_inputs, parsed).bytecode, target, parsed, to))


def _import(source: Any, example_inputs: Any, options: Options) -> Model:
    if isinstance(source, str | Path):
        source = Path(source)
        if source.suffix.lower() != ".pt2":
            raise UnsupportedError(f"cannot compile {source}: the only files supported are PyTorch's .pt2")
    elif "torch" not in sys.modules:
        raise UnsupportedError(f"cannot compile a {type(source).__name__}: only PyTorch models are supported")
    warm_up()
    try:
        from stepwell.frontends.pytorch.export import import_model
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise InputError(
            "a .pt2 file needs PyTorch: install Stepwell's `torch` extra, or `pip install torch`"
        ) from None
    return import_model(source, example_inputs, options)
