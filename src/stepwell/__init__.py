"""Stepwell, a tensor compiler that lowers models step by step through MLIR."""

import sys
from typing import TYPE_CHECKING, Any

if sys.platform not in ("linux", "darwin") or sys.maxsize < 2**32:
    raise ImportError(
        f"Stepwell cannot run on this system ({sys.platform}, {sys.maxsize.bit_length() + 1} bits). Its compiler's "
        "worker processes and its runtime need a 64-bit Linux or macOS. On Windows, use it under WSL."
    )

from stepwell.errors import CompileError, InputError, RunError, StepwellError, UnsupportedError
from stepwell.loading import load
from stepwell.runtime.program import Program

if TYPE_CHECKING:
    from stepwell.api import compile, compile_generator, lower
    from stepwell.generation.generator import Generator

    __version__: str

__all__ = [
    "CompileError",
    "Generator",
    "InputError",
    "Program",
    "RunError",
    "StepwellError",
    "UnsupportedError",
    "compile",
    "compile_generator",
    "load",
    "lower",
]


def __getattr__(name: str) -> Any:
    """Load MLIR only when something is compiled, and the package's metadata only when its version is asked for."""
    if name == "__version__":
        from importlib.metadata import version

        return version("stepwell")
    if name == "Generator":
        from stepwell.generation.generator import Generator

        return Generator
    if name not in ("compile", "compile_generator", "lower"):
        raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
    from stepwell import api

    return getattr(api, name)
