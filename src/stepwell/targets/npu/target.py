"""The target `npu`: the CPU's, with an accelerator and three more steps."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from stepwell.sdk.targets import CpuTarget, ModulePass, Stage
from stepwell.targets.npu.accelerator import NpuAccelerator
from stepwell.targets.npu.dialect import Npu
from stepwell.targets.npu.runtime import abi
from stepwell.targets.npu.runtime.chip import Chip
from stepwell.targets.npu.runtime.executable import REQUIREMENT
from stepwell.targets.npu.to_calls import lower_commands
from stepwell.targets.npu.to_dma import insert_dma
from stepwell.targets.npu.to_npu import convert_kernels, name_steps

_ON_TENSORS = ("func", "linalg", "tensor", "arith", "math", "scf", "stepwell", "npu")


class NpuTarget(CpuTarget):
    device = "npu"
    variants = ()
    dialects = (Npu,)
    runtime_functions = (*CpuTarget.runtime_functions, *abi.FUNCTIONS)
    launchers = (("npu", abi.LAUNCH),)

    def __init__(self, variant: str = "") -> None:
        super().__init__()
        self.chip = Chip.parse(variant)
        self.name = f"npu:{self.chip.text()}".rstrip(":")
        self.accelerator = NpuAccelerator(self.chip)

    def __repr__(self) -> str:
        return f"NpuTarget({self.chip}, {self.machine})"

    @property
    def requirements(self) -> tuple[str, ...]:
        return (*super().requirements, REQUIREMENT + self.chip.text(whole=True))

    def stages(self, opt_level: int) -> Sequence[Stage]:
        *on_cpu, to_llvm = super().stages(opt_level)
        to_npu = ModulePass("convert-linalg-to-npu", functools.partial(convert_kernels, chip=self.chip))
        to_dma = ModulePass("insert-dma", functools.partial(insert_dma, chip=self.chip))
        return [
            Stage("npu", [ModulePass("name-steps", name_steps), to_npu], _ON_TENSORS),
            Stage("npu-dma", [to_dma], (*_ON_TENSORS, "memref")),
            # These work on the CPU's kernels and the host functions.
            *(replace(stage, leaves=(*(stage.leaves or ()), "npu", "memref")) for stage in on_cpu),
            replace(to_llvm, passes=[ModulePass("convert-npu-to-calls", lower_commands), *to_llvm.passes]),
        ]
