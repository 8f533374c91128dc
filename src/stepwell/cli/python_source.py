"""Get a model from `FILE.py:FUNCTION`, and learn which files that reads."""

import functools
import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from stepwell.errors import InputError, StepwellError

_recordings: list[set[Path]] = []


def call_function(path: Path, name: str) -> tuple[Any, set[Path]]:
    """Call a function in a Python file. Return its result, and the files and modules that it may have read."""
    sys.path.insert(0, str(path.absolute().parent))  # as when Python runs it
    try:
        # What a model prints is no part of the JSON or the IR.
        with _recording_reads() as files, redirect_stdout(sys.stderr):
            defined = runpy.run_path(str(path.absolute()))
            if not callable(defined.get(name)):
                raise InputError(f"{path} defines no function {name!r}")
            result = defined[name]()
    except StepwellError:
        raise
    except Exception as error:
        raise InputError(f"{path}:{name} raised {type(error).__name__}: {error}") from None
    # A module that was loaded from its cached bytecode has a source that was never opened.
    sources = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    if models := [file for file in files if file.suffix.lower() == ".onnx" and "onnx" in sys.modules]:
        from stepwell.frontends.onnx.model import external_files_of

        files.update(*map(external_files_of, models))  # `onnx.load` opens those in C++, which no hook sees
    return result, files | {Path(source) for source in sources if isinstance(source, str)}


@contextmanager
def _recording_reads() -> Iterator[set[Path]]:
    _listen()
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


@functools.cache
def _listen() -> None:
    """Install the hook that sees each file being opened. Python cannot remove one, so it is done once."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _recordings:
            file, _, flags = arguments
            if not isinstance(file, int) and not flags & os.O_WRONLY:
                _recordings[-1].add(Path(os.fsdecode(file)).absolute())

    sys.addaudithook(hook)
