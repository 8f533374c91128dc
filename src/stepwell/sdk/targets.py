"""What a target provides, and the CPU target to build on."""

from stepwell.errors import CompileError, InputError, UnsupportedError
from stepwell.graph.accelerator import Accelerator, Cost
from stepwell.graph.preferences import Preferences
from stepwell.ir.stage import ModulePass, Stage, upstream
from stepwell.targets import Target
from stepwell.targets.cpu.calling_convention import Linker, memref_at, store_words
from stepwell.targets.cpu.target import CpuTarget

__all__ = [
    "Accelerator",
    "CompileError",
    "Cost",
    "CpuTarget",
    "InputError",
    "Linker",
    "ModulePass",
    "Preferences",
    "Stage",
    "Target",
    "UnsupportedError",
    "memref_at",
    "store_words",
    "upstream",
]
