"""Refuse to write over a file that the user would lose. Call these before anything is written."""

import mmap
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from stepwell.errors import FileError


def is_among(path: Path, files: Iterable[Path]) -> bool:
    """Whether a path leads to one of some files, by any name or link."""
    for file in files:
        with suppress(OSError, ValueError):  # a model may give any name
            if path.samefile(file):
                return True
    return False


def protect_sources(path: Path, sources: Iterable[Path]) -> None:
    """Refuse an output that is one of the files that were read to make it."""
    if is_among(path, sources):
        raise FileError(
            f"cannot write {path}: it is the model itself, or a file that was read with it. Choose another output."
        )


def has_mark(path: Path, mark: bytes) -> bool:
    """Whether a file can be read, and holds a match of the regular expression `mark`."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return re.search(mark, data, re.DOTALL) is not None
    return False


def protect_foreign(path: Path, is_own: bool) -> None:
    """Refuse an output whose name the user did not give, if it would replace contents that Stepwell did not write."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not is_own and path.stat().st_size:
            raise FileError(
                f"cannot write {path}: it would replace a file that Stepwell did not write there. "
                "Move that file, or choose another output."
            )
