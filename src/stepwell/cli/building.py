"""The commands that compile: `compile`, `lower`, `schedules`, `tune` and `opt`."""

import enum
import sys
import time
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from stepwell.cli import display, language
from stepwell.cli import parameters as p
from stepwell.cli.shared_options import COMPILING, DUMPING, with_subject
from stepwell.cli.subject import Subject
from stepwell.errors import InputError
from stepwell.overwriting import protect_sources
from stepwell.runtime.files import read_source, replacing
from stepwell.runtime.program import Program

if TYPE_CHECKING:
    from stepwell.driver.compilation import Progress


class Emit(enum.StrEnum):
    PROGRAM = "program"
    OBJECT = "object"


@with_subject("target", *COMPILING, *DUMPING)
def compile(
    subject: Subject,
    output: p.Output = None,
    emit: Annotated[
        Emit, Option(help="A .stepwell file, or an object file with a C header and weights.")
    ] = Emit.PROGRAM,
    context: p.Context = None,
    time_passes: p.TimePasses = False,
    json: p.Json = False,
) -> None:
    """Compile a model and save it. Example inputs fix its shapes. A language model becomes a generator."""
    start = time.perf_counter()
    with display.progress_bar() as progress:
        subject.progress = progress
        if language.is_language_model(subject.path):
            files = [_save_generator(subject, output, emit, context, progress)]
        elif context:
            raise InputError("--context is for a language model's folder or name")
        else:
            files = _save_program(subject, output, emit, progress)
    seconds, written = time.perf_counter() - start, {str(file): file.stat().st_size for file in files}
    if json:
        counts = {"cached": progress.is_cached, "parts": progress.parts, "parts_compiled": progress.parts_compiled}
        display.print_json({"files": written, "seconds": seconds, **counts, "passes": display.pass_times(progress)})
        return
    if time_passes:
        display.print_pass_times(progress)
    listed = ", ".join(f"{file} ({display.size(size)})" for file, size in written.items())
    print(f"Wrote {listed} in {seconds:.1f} s{', from the cache' * progress.is_cached}")


def _output_path(output: Path | None, default: str) -> Path:
    return output / default if output and output.is_dir() else output or Path(default)


def _save_program(subject: Subject, output: Path | None, emit: Emit, progress: "Progress") -> list[Path]:
    from stepwell.driver.compilation import compile_model
    from stepwell.driver.objects import OBJECT_MARK, check_object_files, write_object

    path = _output_path(output, subject.path.absolute().stem + (".o" if emit is Emit.OBJECT else ".stepwell"))
    subject.check_output(path, OBJECT_MARK if emit is Emit.OBJECT and path != output else None)
    if emit is Emit.OBJECT:
        check_object_files(subject.model, path)  # before the settings, which write to the folder of dumps
        return write_object(subject.model, subject.settings, path, progress)
    Program(compile_model(subject.model, subject.settings, progress), None).save(path)
    return [path]


def _save_generator(
    subject: Subject, output: Path | None, emit: Emit, context: int | None, progress: "Progress"
) -> Path:
    if subject.given or emit is Emit.OBJECT:
        raise InputError("a language model becomes a generator, which takes no example inputs and is no object file")
    path = _output_path(output, f"{subject.path.resolve().name}.stepwell")
    own_files = [file for file in subject.path.glob("*") if file.suffix.lower() != ".stepwell"]
    protect_sources(path, own_files)
    subject.check_output(path, has_model=False)
    language.compiled(str(subject.path), subject.target, context, subject.options, progress).save(path)
    return path


@with_subject("target", *COMPILING, *DUMPING)
def lower(
    subject: Subject,
    to: Annotated[str, Option(metavar="STAGE", help="A stage that `stepwell targets` lists, or stablehlo.")] = "linalg",
    output: p.Output = None,
    time_passes: p.TimePasses = False,
) -> None:
    """Print one stage of a model. A file gets the weights beside it, so that it can be edited and compiled."""
    from stepwell.driver import compilation
    from stepwell.export.module import STABLEHLO
    from stepwell.targets import find_target

    compilation.check_stage(subject.target, to)
    subject.check_output(output)
    needs_weights = to not in (STABLEHLO, *find_target(subject.target).listings)
    with display.progress_bar() as progress:
        subject.progress, folder = progress, output.parent if output and needs_weights else None
        settings = compilation.settings_for(subject.model, subject.target, subject.options, folder)
        text = compilation.stage_text(subject.model, replace(settings, schedules=subject.schedules), to, progress)
    _write(text, output)
    if time_passes:
        display.print_pass_times(progress)


@with_subject("target", *COMPILING)
def schedules(subject: Subject, output: p.Output = None) -> None:
    """Print each kernel's schedule as JSON, which --schedules takes back."""
    subject.check_output(output)
    _write(dumps(subject.parts.artifact.schedules, indent=2) + "\n", output)


@with_subject("sizes", "target", "threads", *(name for name in COMPILING if name != "tune"))
def tune(
    subject: Subject,
    seconds: Annotated[float, Option("--seconds", "--tune", min=0, help="How long to search for.")] = 60,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .stepwell file for the program, or another for the JSON.")
    ] = None,
) -> None:
    """Search for faster schedules on this machine, and print them as JSON. Ctrl-C keeps the best so far."""
    subject.check_output(output)
    subject.options = replace(subject.options, tune=seconds)
    parts, progress = subject.parts, subject.progress
    assert progress and progress.tuned
    if output and output.suffix.lower() == ".stepwell":
        Program(parts, None).save(output)
    else:
        _write(dumps(parts.artifact.schedules, indent=2) + "\n", output)
    took, _, candidates, share = progress.tuned
    outcome = f"{1 / share:.2f}x as fast" if share < 1 else "nothing is faster than the defaults beyond the noise"
    print(f"{candidates} candidates in {took:.0f} s: {outcome}.", file=sys.stderr)


def opt(
    file: Annotated[Path, Argument(help="MLIR, as text or bytecode.", show_default=False)],
    passes: Annotated[
        list[str] | None,
        Option("--pass", "--pass-pipeline", "-p", help="A pass or stage of Stepwell's, or a pipeline of MLIR's."),
    ] = None,
    output: p.Output = None,
    target: p.Target = "cpu",
    opt_level: p.OptLevel = 2,
    locations: Annotated[bool, Option("--locations", help="Print where each operation came from.")] = False,
) -> None:
    """Run passes on an MLIR file, in the order given, and print the result."""
    from stepwell.driver.workers.opt import OptJob
    from stepwell.driver.workers.pool import run_jobs
    from stepwell.frontends.mlir.source import Source

    if output:
        protect_sources(output, [file])
    job = OptJob(Source(str(file), None, read_source(file)), tuple(passes or ()), target, opt_level, locations)
    _write(run_jobs([job])[0], output)


def _write(text: str, path: Path | None) -> None:
    if path is None:
        print(text.rstrip("\n"))
        return
    with replacing(path) as file:
        file.write(text.encode())
