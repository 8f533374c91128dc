"""A plug-in target whose first stage goes wrong in the way that its name says."""

import ctypes
import time

from stepwell.ir.stage import ModulePass, Stage
from stepwell.targets.cpu.target import CpuTarget

FAULTS = {
    "crash": lambda module: ctypes.string_at(0),
    "hang": lambda module: time.sleep(1000),
    "raise": lambda module: 1 / 0,
    "idle": lambda module: None,
}


class FaultyTarget(CpuTarget):
    def __init__(self, variant):
        super().__init__()
        self.fault = FAULTS[variant]

    def stages(self, opt_level):
        first, *rest = super().stages(opt_level)
        return [Stage(first.name, [ModulePass("faulty", self.fault)], first.leaves), *rest]
