"""What a command works on: a model or a saved program, and its inputs."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepwell.cli import arrays, display
from stepwell.cli.python_source import call_function
from stepwell.errors import InputError
from stepwell.options import Options
from stepwell.overwriting import has_mark, protect_foreign, protect_sources
from stepwell.runtime import container
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.cores import default_threads
from stepwell.runtime.examples import flat_examples
from stepwell.runtime.files import open_source
from stepwell.runtime.program import Program
from stepwell.runtime.saved import Saved
from stepwell.runtime.signature import Signature

if TYPE_CHECKING:
    from stepwell.driver.compilation import Progress
    from stepwell.driver.workers.lowering import Settings
    from stepwell.frontends.model import Model


class Subject:
    def __init__(
        self,
        source: str,
        inputs: Sequence[str] | None,
        target: str = "cpu",
        sizes: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self.target, self.options = target, Options(**options)
        self.threads = self.options.threads or default_threads()
        self._sizes = sizes or ()
        self.given = arrays.read_inputs(inputs or ())
        file, _, function = source.rpartition(":")
        self._function = function if file.lower().endswith(".py") else ""
        self.path = Path(file if self._function else source)
        self.name = Path(source).name
        self.progress: Progress | None = None
        self._read = {self.path, *(arrays.name_and_path(text)[1] for text in inputs or ())}  # the files read so far
        self._read.update(path for path in (self.options.schedules, self.options.transform) if isinstance(path, Path))

    @cached_property
    def is_saved(self) -> bool:
        if self.path.is_dir():
            return False
        with open_source(self.path) as file:
            return self.path.suffix.lower() == ".stepwell" or file.read(len(container.MAGIC)) == container.MAGIC

    @cached_property
    def source(self) -> tuple[Any, Any]:
        """The model or its file, with the example inputs that were given or that came with it."""
        if self.is_saved:
            raise InputError(f"{self.path} is compiled already, and this needs the model that it was compiled from")
        if self.path.suffix.lower() == ".py" and not self._function:
            raise InputError(f"name the function that returns the model, as in {self.path}:build")
        given, files = call_function(self.path, self._function) if self._function else (self.path, set())
        self._read |= files
        model, examples = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        # A `.pt2` states its own inputs.
        return model, None if self.path.suffix.lower() == ".pt2" else arrays.as_examples(self.given, examples)

    @cached_property
    def model(self) -> "Model":
        from stepwell.driver.workers.pool import warm_up
        from stepwell.frontends.sources import import_model
        from stepwell.targets import find_target

        find_target(self.target)
        warm_up()
        with redirect_stdout(sys.stderr):
            model = import_model(*self.source, self.options)
        self._read.update(model.sources)
        return replace(model, sources=tuple(self._read))

    def check_output(self, path: Path | None, mark: bytes | None = None, has_model: bool = True) -> None:
        """Refuse to write over a file that was read. Without `has_model`, importing the model has failed.

        For a name that the user did not give, `mark` is the pattern by which Stepwell knows a file of its own.
        """
        if path:
            protect_sources(path, self.model.sources if has_model and not self.is_saved else self._read)
        if path and mark:
            protect_foreign(path, has_mark(path, mark))

    @cached_property
    def settings(self) -> "Settings":
        from stepwell.driver.compilation import settings_for

        return replace(settings_for(self.model, self.target, self.options), schedules=self.schedules)

    @cached_property
    def schedules(self) -> Schedules:
        """The fields that override the defaults: those that were given, and those that tuning finds."""
        from stepwell.driver.compilation import Progress
        from stepwell.driver.tuning.tune import example_calls, schedules_for

        def calls(signature: Signature) -> list[list[Any]]:
            is_stated = self.given or self._sizes
            return [self._inputs_for(signature)] if is_stated else example_calls(self.source[1], signature)

        return schedules_for(self.model, self.target, self.options, calls, self.progress or Progress())

    @cached_property
    def parts(self) -> Saved:
        if self.is_saved:
            if self.target != "cpu" or self.options.opt_level != Options().opt_level:
                raise InputError(f"{self.path} is compiled already, so --target and --opt-level cannot change it")
            for name in ("precision", "schedules", "transform", "tune"):
                if getattr(self.options, name) != getattr(Options(), name):
                    raise InputError(f"{self.path} is compiled already, so --{name} cannot change it")
            return Saved.unpack(*container.read(self.path), str(self.path))
        from stepwell.driver.compilation import compile_model

        with display.progress_bar() as self.progress:
            return compile_model(self.model, self.settings, self.progress)

    def program(self, parts: Saved | None = None, threads: int | None = None) -> Program:
        """Make a program that takes its tensors as a flat list, and gives results as a loaded program does."""
        parts = parts or self.parts
        flat = {f"input {number}": number for number in range(len(parts.signature.inputs))}
        signature = replace(parts.signature, parameters=dict(flat), assemble=None)
        return Program(replace(parts, signature=signature), threads or self.threads)

    def inputs(self, may_make_up: bool = True) -> list[Any]:
        """Return a flat list of inputs: those that were given, or else the model's examples, or else made-up ones."""
        return self._inputs_for(self.parts.signature, may_make_up)

    def _inputs_for(self, signature: Signature, may_make_up: bool = True) -> list[Any]:
        if self._sizes and self.given:
            raise InputError("--size is for inputs that are made up, so it does not go with inputs from files")
        has_examples = not self.given and not self._sizes and not self.is_saved
        if has_examples and (values := flat_examples(signature, self.source[1])) is not None:
            return values
        if self.given or not may_make_up:
            return arrays.flat_inputs(signature, self.given)
        return arrays.made_up(signature, self._sizes)
