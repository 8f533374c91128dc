"""Choosing a kernel's schedule, and emitting its loops."""

from stepwell.ir import build, expr, poly
from stepwell.ir.function import Function
from stepwell.ir.nest import Nest
from stepwell.lowering.accumulate import Accumulation, blocking_for
from stepwell.lowering.code import Code
from stepwell.lowering.description import Core
from stepwell.lowering.kernel import Schedule
from stepwell.lowering.schedule import kernel_nests, schedule_kernels, shared_schedule, with_vector_math
from stepwell.lowering.sweep import Sweep
from stepwell.lowering.vectorize import Lanes, Point, Vectorizer

__all__ = [
    "Accumulation",
    "Code",
    "Core",
    "Function",
    "Lanes",
    "Nest",
    "Point",
    "Schedule",
    "Sweep",
    "Vectorizer",
    "blocking_for",
    "build",
    "expr",
    "kernel_nests",
    "poly",
    "schedule_kernels",
    "shared_schedule",
    "with_vector_math",
]
