"""Refuse a folder that is plainly no SavedModel, without the seconds that importing TensorFlow takes."""

from pathlib import Path

from stepwell.errors import InputError
from stepwell.runtime.files import open_source

_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")


def require_saved_model(folder: Path) -> None:
    graphs = [folder / name for name in _GRAPHS if (folder / name).exists()]
    if not graphs:
        raise InputError(f"{folder} is a folder, but not a SavedModel: it has no {_GRAPHS[0]}")
    shards = (file for file in folder.glob("variables/variables.*") if file.is_file() and file.stat().st_size)
    for file in (graphs[0], *shards):
        with open_source(file):  # it raises a clear error for an empty file or a Git LFS pointer
            pass


def saved_model_files(folder: Path) -> list[Path]:
    """The files that belong to a SavedModel, without any others that lie in its folder."""
    return [file for pattern in ("*.pb", "*.pbtxt", "variables/**/*", "assets/**/*") for file in folder.glob(pattern)]
