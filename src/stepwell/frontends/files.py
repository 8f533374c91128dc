"""Open a file that the user names, or say what is wrong with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stepwell.errors import InputError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextmanager
def open_source(path: Path) -> Iterator[BinaryIO]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path} does not exist") from None
    except OSError as error:
        problem = "is a folder, not a file" if path.is_dir() else f"cannot be read: {error.strerror}"
        raise InputError(f"{path} {problem}") from None
    with file:
        start = file.peek(len(_LFS_POINTER))
        if not start:
            raise InputError(f"{path} is empty")
        if start.startswith(_LFS_POINTER):
            raise InputError(f"{path} is a Git LFS pointer, not the file that it stands for: run `git lfs pull`")
        yield file


def read_source(path: Path) -> bytes:
    with open_source(path) as file:
        return file.read()
