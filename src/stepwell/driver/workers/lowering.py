"""Take a module through the stages, pass by pass, timing, verifying and dumping as asked."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from torch_mlir import ir

from stepwell.driver import pipeline
from stepwell.driver.dumps import Dumper
from stepwell.driver.released import upgrade_dump
from stepwell.driver.workers.entries import describe
from stepwell.driver.workers.step import Announce, Step
from stepwell.driver.written import admitting_written, check_written, place_script, refuse_overrides
from stepwell.errors import InputError
from stepwell.frontends.mlir.dumps import number_ports
from stepwell.graph.choices import GRAPH, Choices
from stepwell.ir.editor import Editor
from stepwell.ir.loops.function import DEVICE
from stepwell.ir.loops.reader import is_kernel
from stepwell.ir.mlir import build, marks
from stepwell.ir.mlir.context import functions, name_of, to_text
from stepwell.ir.mlir.marks import mark
from stepwell.ir.stage import Stage, verify
from stepwell.lowering.schedules.attribute import applied_schedules, override_schedules, refuse_late_edits
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.description import Description
from stepwell.targets import Abilities, find_target


@dataclass(frozen=True)
class Settings:
    target: str
    opt_level: int
    verify_each: bool = False
    dump_dir: Path | None = None
    dump: str = "stages"
    weights_file: str = ""  # for the text of the IR to name
    without: str = ""  # a technique to leave out
    precision: str = "source"
    schedules: Schedules = field(default_factory=dict)  # fields that override the choice
    # Whether `schedules` may name kernels that the module lacks, as it does for one of several graphs.
    has_other_kernels: bool = False


class Lowering:
    def __init__(self, module: ir.Module, settings: Settings, announce: Announce, is_shown: bool) -> None:
        """Work out which passes are left for a module. `is_shown` says that the text of a stage will be asked for."""
        self.module, self.target = module, find_target(settings.target)
        self.names = pipeline.stage_names(self.target)
        self.seconds: dict[Step, float] = {}
        self.description: Description | None = None
        self._settings, self._announce = settings, announce
        numbers = pipeline.stage_numbers(self.target) if settings.dump_dir else {}
        self._dumper = Dumper(settings.dump_dir, settings.dump, numbers) if settings.dump_dir else None
        self._is_shown = is_shown or bool(self._dumper)
        self.schedules: Schedules = {}  # of the kernels whose loops have been written so far
        upgrade_dump(module, self.names)
        place_script(module, settings.without)
        self._start = mark(module, marks.STAGE) or "input"
        self._opt_level = self._resume(mark(module, marks.PASS))
        self.choices = Choices(settings.schedules.get(GRAPH, {}))
        self._every = pipeline.stages(self.target, self._opt_level, settings.without, settings.precision, self.choices)
        self.stages = pipeline.remaining(self._every, self._start, mark(module, marks.PASS))
        self._mark(marks.TARGET, settings.target)
        self._mark(marks.OPT_LEVEL, self._opt_level)
        if settings.weights_file:
            self._mark(marks.WEIGHTS, settings.weights_file)
        if settings.schedules and "tiles" not in self.names:
            raise InputError(f"option 'schedules': the target {settings.target} has no schedules that can be changed")
        if self.description:  # it is a dump from after `kernels`
            self._override_schedules()
            refuse_late_edits(module)

    def _override_schedules(self) -> None:
        refuse_overrides(self.module, self._settings.schedules)
        unknown = [name for name in override_schedules(self.module, self._settings.schedules) if name != GRAPH]
        if not self._settings.has_other_kernels:
            self.choices.require_all_used()
        if unknown and not self._settings.has_other_kernels:
            names = ", ".join(name_of(op) for op in self.module.body.operations if is_kernel(op))
            raise InputError(f"option 'schedules' names the kernel {unknown[0]}, but the kernels are {names or 'none'}")

    def _resume(self, step: str) -> int:
        """Take up what a dump records, and return the optimization level to go on with."""
        place = self.names.index(self._start) if self._start in self.names else 0
        made_for, level = mark(self.module, marks.TARGET), mark(self.module, marks.OPT_LEVEL)
        is_scheduled = (place, bool(step)) > (self.names.index("kernels"), False)
        devices = {func.attributes[DEVICE].value for func in functions(self.module) if DEVICE in func.attributes}
        accelerator = Abilities.of(self.target).accelerator
        is_foreign = self._start not in self.names or devices - {accelerator and accelerator.device}
        if (is_scheduled or is_foreign) and made_for not in ("", self._settings.target):
            raise InputError(f"this dump is already lowered for target {made_for!r}: compile it for that")
        if is_scheduled:
            try:
                self.description = Description.from_text(mark(self.module, marks.DESCRIPTION))
            except (SyntaxError, ValueError, TypeError, KeyError):
                raise InputError(
                    f"a dump of stage `{self._start}` needs the `{marks.DESCRIPTION}` that it was written with"
                ) from None
        return int(level) if level.isdecimal() and (step or is_scheduled) else self._settings.opt_level

    def _mark(self, name: str, value: str | int) -> None:
        self.module.operation.attributes[name] = build.attribute(value)

    @contextmanager
    def timed(self, step: Step) -> Iterator[None]:
        self._announce(step)
        start = time.perf_counter()
        yield
        self.seconds[step] = time.perf_counter() - start

    def stages_to(self, last: str) -> list[Stage]:
        names = [stage.name for stage in self.stages]
        if last not in names:
            raise InputError(f"a dump of stage `{names[0]}` cannot go back to stage `{last}`")
        return self.stages[: names.index(last) + 1]

    def run(self, stage: Stage, describes: bool = True) -> None:
        """Run the next of `stages`. Without `describes`, the module need not have a host function."""
        number, editor, dumper = self.names.index(stage.name), Editor(self.module), self._dumper
        skipped = len(self._every[number].passes) - len(stage.passes)
        if stage.name == "input" and self._is_shown:
            number_ports(self.module)
        if stage.name == "kernels":
            check_written(self.module, self._every, self._settings.target, self._settings.precision)
        for count, step in enumerate(stage.passes, skipped + 1):
            with self._keeping(editor):
                with self.timed(Step(stage.name, step.name)):
                    editor.apply(step)
                self._mark(marks.PASS, step.name)
                if dumper and dumper.mode in ("passes", "changes"):
                    dumper.step(stage.name, count, step.name, *_texts(editor.snapshot()))
                if self._settings.verify_each:
                    verify(editor.snapshot(), f"after pass `{step.name}`")
        with self._keeping(editor), self.timed(Step(stage.name)):
            self._mark(marks.STAGE, stage.name)
            if marks.PASS in editor.module().operation.attributes:
                del self.module.operation.attributes[marks.PASS]
            if stage.name == "kernels":
                self._override_schedules()
            self.schedules |= applied_schedules(self.module)
            if dumper:
                dumper.stage(stage.name, "mlir", *_texts(editor.snapshot()))
            admitting_written(stage, self.module).check(self.module)
            if stage.name == "kernels" and describes:
                self.description = describe(self.module)

    def record_description(self) -> None:
        """Write the runtime's description on the module, since the IR after `kernels` no longer says it."""
        if self._is_shown and self.description:
            self._mark(marks.DESCRIPTION, self.description.to_text())

    def listing(self, name: str) -> str:
        with self.timed(Step(name)):
            text = self.target.listing(self.module, name)
        if self._dumper:
            self._dumper.stage(name, "txt", text)
        return text

    def emit(self) -> bytes:
        with self._keeping(Editor(self.module)), self.timed(Step("code")):
            return self.target.emit(self.module)

    def _keeping(self, editor: Editor) -> AbstractContextManager[None]:
        dumper = self._dumper
        return dumper.keeping(to_text(editor.snapshot())) if dumper and dumper.mode == "failure" else nullcontext()


def _texts(copy: ir.Module) -> tuple[str, str]:
    """Print a module twice: whole, and as its operations alone without locations, for telling what changed."""
    return to_text(copy), "".join(op.get_asm(use_local_scope=True, assume_verified=True) for op in copy.body.operations)
