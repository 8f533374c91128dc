"""The `stepwell` command. A command imports the compiler only if it needs it."""

import sys

import typer

from stepwell.cli import building, language, reports, running, system
from stepwell.errors import StepwellError

app = typer.Typer(
    help="Compile models through MLIR, run them, and see what the compiler did.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(building.compile, running.run, language.chat, building.lower, building.schedules, building.tune, building.opt),
    *(running.bench, running.profile, reports.explain, reports.check, reports.inspect, system.targets, system.cache),
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="stepwell")
    except (StepwellError, OSError, MemoryError) as error:
        sys.exit(f"error: {error}")
