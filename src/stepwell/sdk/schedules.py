"""Emitting a kernel's loops."""

from stepwell.ir import build, expr, poly
from stepwell.lowering.code import Code

__all__ = ["Code", "build", "expr", "poly"]
