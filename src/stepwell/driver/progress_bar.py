"""Show a compilation's progress on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar

from stepwell.driver.compilation import Progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Yield a `Progress` that draws a bar while a model compiles, if the standard error is a terminal."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with Bar(*columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task("Importing the model", total=None)

        def changed(progress: Progress) -> None:
            if tuned := progress.tuned:
                text = f"Tuning: {tuned.candidates} candidates, about {1 / tuned.share:.2f}x as fast"
                bar.update(task, description=text, completed=tuned.seconds, total=tuned.most_seconds or None)
                return
            done = progress.parts_cached + progress.parts_compiled
            text = f"Generating code, {done} of {progress.parts}" if progress.parts else f"At {progress.step}"
            bar.update(task, description=text, completed=done, total=progress.parts or None)

        yield Progress(changed)
