"""What a target provides, and the CPU target to build on."""

from stepwell.errors import CompileError, InputError, UnsupportedError
from stepwell.graph.preferences import Preferences
from stepwell.ir.stage import ModulePass, Stage, upstream
from stepwell.targets import Target
from stepwell.targets.cpu.target import CpuTarget

__all__ = [
    "CompileError",
    "CpuTarget",
    "InputError",
    "ModulePass",
    "Preferences",
    "Stage",
    "Target",
    "UnsupportedError",
    "upstream",
]
