"""What runs a target's code. It imports neither MLIR nor a framework, so that saved programs need neither."""

from stepwell.errors import InputError, RunError
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.cpu.executable import CpuExecutable
from stepwell.runtime.cpu.frame import Frame
from stepwell.runtime.executable import Executable, Simulation, Sizes

__all__ = ["Artifact", "CpuExecutable", "Executable", "Frame", "InputError", "RunError", "Simulation", "Sizes"]
