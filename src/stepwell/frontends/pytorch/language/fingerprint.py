"""Tell whether a model would be traced as it was before, without tracing it.

A recording shows what the model does at one size. What it does at others follows from the code that ran, the plain
values and attributes that this code names, and the settings of the modules. The values of weights of floats are no
part of a trace.
"""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
import transformers
from torch import Tensor

from stepwell.frontends.pytorch.language.recording import Recording, digest_of, plain_text, settings_of

# The code in these is known by its version. The cache's keys hold a hash of Stepwell's own.
_VERSIONED = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[3]))
_STANDARD = sysconfig.get_path("stdlib")


class Fingerprint:
    def __init__(self) -> None:
        self._seen: set[CodeType] = set()
        self._lines: list[str] = []
        self._files: set[str] = set()
        self._is_complete = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note each Python function that runs inside this, unless a profiler has the hook by which that is done."""
        if sys.getprofile() is not None:
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
            self._is_complete = True
        finally:
            sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, argument: Any) -> None:
        if event != "call" or (code := frame.f_code) in self._seen:
            return
        self._seen.add(code)
        file = code.co_filename
        is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
        if not is_standard and not file.startswith(_VERSIONED):
            visible = [
                *(frame.f_globals[name] for name in code.co_names if name in frame.f_globals),
                *frame.f_locals.values(),
            ]
            attributes = [inspect.getattr_static(value, name, None) for value in visible for name in code.co_names]
            constants = list(map(plain_text, (*code.co_consts, *visible, *attributes)))
            self._lines.append(repr((file, code.co_firstlineno, code.co_code, code.co_names, constants)))
            self._files.add(file)

    def key(self, model: Any, weights: Mapping[str, Tensor], recording: Recording, *choices: Any) -> bytes | None:
        """A hash of all that the trace depends on, with the caller's `choices`, or None if not all of it is known."""
        parts = torch.__version__, transformers.__version__, choices, settings_of(model), sorted(self._lines)
        if not self._is_complete or any(
            type(weight) not in (Tensor, torch.nn.Parameter) for weight in weights.values()
        ):
            return None
        # Weights that share memory are imported as one, and integers, such as zero points, may be looked at.
        owners: dict[int, str] = {}
        sharing = [(name, owners.setdefault(w.data_ptr(), name), w.stride()) for name, w in weights.items()]
        integers = [digest_of(weight) for weight in weights.values() if not weight.is_floating_point()]
        digest = hashlib.sha256(repr((parts, sharing, integers, recording.calls, recording.origins)).encode())
        for file in sorted(self._files):  # they also hold the functions that run only while tracing
            with suppress(OSError):
                digest.update(Path(file).read_bytes())
        return digest.digest()
