"""Stepwell, a tensor compiler that lowers models step by step through MLIR."""

from typing import TYPE_CHECKING, Any

from stepwell.errors import CompileError, InputError, StepwellError, UnsupportedError
from stepwell.runtime.program import Program, load

if TYPE_CHECKING:
    from stepwell.api import compile, lower

__all__ = ["CompileError", "InputError", "Program", "StepwellError", "UnsupportedError", "compile", "load", "lower"]


def __getattr__(name: str) -> Any:
    """Load MLIR only when something is compiled."""
    if name not in ("compile", "lower"):
        raise AttributeError(f"module 'stepwell' has no attribute {name!r}")
    from stepwell import api

    return getattr(api, name)
