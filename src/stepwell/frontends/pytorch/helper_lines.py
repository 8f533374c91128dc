"""Make `torch.export` record the line in a model's helper method, as well as the lines in its `forward` methods."""

import functools
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from typing import Any

import torch

_IS_RECORDING = ContextVar("is_recording", default=False)
_TOOLS = "<tools>"  # stands for the packages whose lines are never the model's
_TOOL_FOLDERS = (PurePath(torch.__file__).parent, PurePath(__file__).parents[2])  # PyTorch and Stepwell


@contextmanager
def recording_helper_lines() -> Iterator[None]:
    """Inside this, the stack trace of each node that this thread traces ends at the model's innermost line."""
    _wrap_frame_filter()
    token = _IS_RECORDING.set(True)
    try:
        yield
    finally:
        _IS_RECORDING.reset(token)


@functools.cache
def _wrap_frame_filter() -> None:
    """PyTorch keeps only frames named `forward`, and has no option to keep others, so its private filter is wrapped."""
    tracer: Any = torch.fx.proxy.TracerBase
    original = getattr(tracer, "_filter_traceback_frames", None)

    def filtered(self: Any, stack: traceback.StackSummary) -> Any:
        assert original
        kept = original(self, stack)
        if _IS_RECORDING.get() and (helper := _innermost_helper(stack)):
            kept.append(helper)
        return kept

    if original:
        tracer._filter_traceback_frames = filtered


def _innermost_helper(stack: traceback.StackSummary) -> traceback.FrameSummary | None:
    """The deepest frame below the model's last `forward` that is in the same package, or None if there is none.

    A line in another package, such as einops, would say less than the model's call of it.
    """
    called: list[traceback.FrameSummary] = []
    for frame in reversed(stack):
        if (package := _package_of(frame.filename)) == _TOOLS:
            continue
        if frame.name == "forward":
            return next((inner for inner in called if _package_of(inner.filename) == package), None)
        called.append(frame)
    return None


@functools.cache
def _package_of(file: str) -> str:
    """The installed package that holds a file, or an empty string for the user's own code."""
    path = PurePath(file)
    if any(path.is_relative_to(folder) for folder in _TOOL_FOLDERS):
        return _TOOLS
    for folder, package in zip(path.parts, path.parts[1:]):
        if folder in ("site-packages", "dist-packages"):
            return package
    return _TOOLS if file.startswith("<") or path.is_relative_to(sysconfig.get_path("stdlib")) else ""
