"""Write the IR to numbered files as it is lowered."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stepwell.errors import FileError
from stepwell.ir.mlir import marks
from stepwell.overwriting import has_mark, protect_foreign, protect_sources

_BEFORE_FAILURE = "before-failure.mlir"
_MARK = re.escape(marks.TARGET).encode()  # an attribute of every module that is dumped


@dataclass
class Dumper:
    folder: Path
    mode: str  # the option `dump`
    numbers: Mapping[str, int]  # of the stages, in their order
    _last: str = ""  # the IR that a change is measured against

    def stage(self, name: str, suffix: str, text: str, plain: str = "") -> None:
        """Write a finished stage. `plain` is its IR without the marks of how far it has come."""
        self._last = plain
        if self.mode != "failure":
            self._write(f"{self.numbers[name]}-{name}.{suffix}", text)

    def step(self, stage: str, number: int, name: str, text: str, plain: str) -> None:
        """Write the IR after one pass, under a name that sorts between those of two stages."""
        stages = list(self.numbers)
        before = stages[stages.index(stage) - 1]
        between = f"-{before}_" if self.numbers[before] == self.numbers[stage] else "."
        if self.mode == "passes" or plain != self._last:
            self._write(f"{self.numbers[before]}{between}{number:02}-{name}.mlir", text)
        self._last = plain

    @contextmanager
    def keeping(self, text: str) -> Iterator[None]:
        """Leave a file of the IR if the enclosed work fails. It is written first, since the process may crash."""
        self._write(_BEFORE_FAILURE, text)
        yield
        (self.folder / _BEFORE_FAILURE).unlink(missing_ok=True)

    def _write(self, name: str, text: str) -> None:
        make_folder(self.folder)
        try:
            (self.folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise FileError(error.errno, f"cannot write {self.folder / name}: {error.strerror}") from None


def check_dump_folder(folder: Path, mode: str, numbers: Mapping[str, int], sources: Sequence[Path]) -> None:
    """Refuse a folder in which a dump could replace one of the `sources`, or a file that is not an earlier dump."""
    names = [f"{number}-{stage}.{suffix}" for stage, number in numbers.items() for suffix in ("mlir", "txt")]
    paths = [folder / name for name in ([_BEFORE_FAILURE] if mode == "failure" else names)]
    if mode in ("passes", "changes"):
        paths += [*folder.glob("[0-9].[0-9][0-9]-*.mlir"), *folder.glob("[0-9]-*_[0-9][0-9]-*.mlir")]
    # A listing has no mark, and is known by the dumps of the stages before it.
    has_dumps = any(has_mark(path, _MARK) for path in paths)
    for path in paths:
        protect_sources(path, sources)
        protect_foreign(path, has_dumps if path.suffix == ".txt" else has_mark(path, _MARK))


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(error.errno, f"option 'dump_dir': cannot write to {folder}: {error.strerror}") from None
