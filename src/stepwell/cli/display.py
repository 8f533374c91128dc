"""Tables, JSON and progress. Names from a model are shown as they are, never as markup."""

import json
import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from stepwell.driver.compilation import Progress


def _console(stderr: bool) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 500  # a pipe has no edge to wrap at
    return console


def print_json(data: Any) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(plain(data), indent=1))


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], stderr: bool = False) -> None:
    """Print rows under a header. A column whose heading starts with ">" is aligned to the right."""
    columns = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold") for name in header
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(header))
    for row in rows:
        table.add_row(*map(str, row))
    _console(stderr).print(table)


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count} bytes"


def progress_bar() -> AbstractContextManager["Progress"]:
    from stepwell.driver.progress_bar import progress_bar  # which loads the compiler

    return progress_bar()


def pass_times(progress: "Progress") -> list[dict[str, Any]]:
    """List the seconds of each step. A step with no pass is a stage's checks, or LLVM's work."""
    return [{"stage": step.stage, "pass": step.name, "seconds": took} for step, took in progress.seconds.items()]


def print_pass_times(progress: "Progress") -> None:
    rows = [(row["stage"], row["pass"], f"{row['seconds'] * 1e3:.1f}") for row in pass_times(progress)]
    print_table(["Stage", "Pass", ">ms"], [*rows, ("total", "", f"{sum(progress.seconds.values()) * 1e3:.1f}")], True)
