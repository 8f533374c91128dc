"""Choosing a kernel's schedule, and emitting its loops."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.function import Function
from stepwell.ir.loops.nest import Nest
from stepwell.ir.mlir import build
from stepwell.lowering.description import Core
from stepwell.lowering.emit.accumulate import Accumulation, blocking_for
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.kernel import Schedule
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.tile_reduction import RegisterTile, TileReduction
from stepwell.lowering.emit.vector_math import with_vector_math
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer
from stepwell.lowering.own_schedules import schedule_kernels, shared_schedule
from stepwell.lowering.schedules.families import kernel_nests

__all__ = [
    "Accumulation",
    "Code",
    "Core",
    "Function",
    "Lanes",
    "Nest",
    "Point",
    "RegisterTile",
    "Schedule",
    "Sweep",
    "TileReduction",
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
