"""Read or replace a file that the user names, or say what is wrong with it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from stepwell.errors import FileError, InputError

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


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file for writing, so that the path ends up with its old contents or all of the new, whatever happens.

    Unless it is `durable`, that does not hold across a loss of power.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".stepwell-{os.urandom(8).hex()}.tmp") if target.name else target
    try:
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is not a regular file")
        with draft.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(target, draft)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(target)
    except BaseException as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, OSError) and not isinstance(error, FileError):
            raise FileError(error.errno, f"cannot write {path}: {error.strerror}") from None
        raise
