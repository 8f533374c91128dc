"""The arguments and options that several commands take."""

import enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from stepwell.options import DUMPS

DumpMode = enum.StrEnum("DumpMode", DUMPS)  # type: ignore[misc]
AFTER_STAGES = DumpMode("stages")

Source = Annotated[
    str,
    Argument(
        help="A model's file, a SavedModel's folder, a dump, or FILE.py:FUNCTION, which returns a model, or a model "
        "and its example inputs. Commands that only run it also take a saved program.",
        show_default=False,
    ),
]
Inputs = Annotated[
    list[str] | None,
    Argument(help="FILE.npy by position, NAME=FILE.npy, or FILE.npz with inputs by name.", show_default=False),
]
Sizes = Annotated[
    list[str] | None, Option("--size", metavar="NAME=N", help="An open size, where inputs are made up. By default 1.")
]
Target = Annotated[str, Option(help="`stepwell targets` lists them.")]
OptLevel = Annotated[
    int, Option("--opt-level", "-O", min=0, max=3, help="0 gives plain loops; 3 trades exact zeros for speed.")
]
Precision = Annotated[str, Option(help="source, or bf16, int8 or int4 for weights and their products.")]
Context = Annotated[
    int | None, Option(min=2, help="For a language model: the most tokens in a conversation. By default up to 2048.")
]
Schedules = Annotated[Path | None, Option(help="A JSON file of fields by kernel, as `stepwell schedules` prints.")]
Transform = Annotated[
    Path | None, Option(help="A script in MLIR's transform dialect, which schedules what it matches.")
]
Tune = Annotated[float | None, Option(min=0, metavar="SECONDS", help="Search for faster schedules on this machine.")]
Threads = Annotated[int | None, Option(min=1, help="By default, OMP_NUM_THREADS or the usable cores.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Output = Annotated[Path | None, Option("--output", "-o", help="The file to write.")]
DumpDir = Annotated[Path | None, Option(help="Write the IR to this folder, with the weights beside it.")]
Dump = Annotated[DumpMode, Option(help="When to write it: after each stage or pass, each change, or on failure.")]
VerifyEach = Annotated[bool, Option("--verify-each", help="Verify the IR after each pass.")]
TimePasses = Annotated[bool, Option("--time-passes", help="Print the time of each pass.")]
