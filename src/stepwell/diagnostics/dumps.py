"""Write the IR to numbered files as it is lowered."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stepwell.errors import FileError

_BEFORE_FAILURE = "before-failure.mlir"


@dataclass
class Dumper:
    folder: Path
    mode: str  # the option `dump`
    _last: str = ""  # the IR that a change is measured against

    def stage(self, number: int, name: str, text: str, plain: str = "") -> None:
        """`plain` is the IR without the marks of how far it has come."""
        self._last = plain
        if self.mode != "failure":
            self._write(f"{number}-{name}", text)

    def step(self, stage: int, number: int, name: str, text: str, plain: str) -> None:
        """After a pass. The files sort between those of two stages."""
        if self.mode == "passes" or plain != self._last:
            self._write(f"{stage - 1}.{number:02}-{name}.mlir", text)
        self._last = plain

    @contextmanager
    def keeping(self, text: str) -> Iterator[None]:
        """The file is written first, since the process may not live to see the failure."""
        self._write(_BEFORE_FAILURE, text)
        yield
        (self.folder / _BEFORE_FAILURE).unlink(missing_ok=True)

    def _write(self, name: str, text: str) -> None:
        make_folder(self.folder)
        try:
            (self.folder / name).write_text(text, encoding="utf-8")
        except OSError as error:
            raise FileError(error.errno, f"cannot write {self.folder / name}: {error.strerror}") from None


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(error.errno, f"option 'dump_dir': cannot write to {folder}: {error.strerror}") from None
