"""NVIDIA's GPUs, through NVVM to PTX. None of this has run on one."""

from typing import Any

from torch_mlir import ir

from stepwell.codegen.llvm import Processor
from stepwell.errors import InputError
from stepwell.ir.mlir import build
from stepwell.runtime.gpu.cuda import CudaExecutable
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.targets.gpu import nvvm
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.to_llvm import LlvmGpuTarget

KIB = 1024
# Code for sm_80 and sm_90 runs on every later GPU too, and the least shared memory among those is 99 KiB.
NAMED = {
    "sm_80": Gpu(32, 99 * KIB, 1024, 108, 64, (("mma", 1024),), async_copies=True, has_exp2=True),
    "sm_90": Gpu(32, 99 * KIB, 1024, 132, 128, (("mma", 1400),), async_copies=True, has_exp2=True),
    "sm_90a": Gpu(32, 227 * KIB, 1024, 132, 128, (("mma", 1400), ("wgmma", 2048)), async_copies=True, has_exp2=True),
}


class CudaTarget(LlvmGpuTarget):
    device = "cuda"
    dialect = "nvvm"
    variants = tuple(NAMED)
    lowerings = nvvm.LOWERINGS

    def __init__(self, variant: str = "") -> None:
        """Choose a GPU by its name. With no name, take the best that this machine runs, or else the most portable."""
        variant = variant or CudaExecutable.best_of(self.variants)
        if variant not in NAMED:
            raise InputError(
                f"unknown target 'cuda:{variant}'; the CUDA targets are cuda, cuda:{', cuda:'.join(NAMED)}"
            )
        super().__init__(NAMED[variant], [variant])
        self.name, self.processor = f"cuda:{variant}", Processor("nvptx64-nvidia-cuda", variant, ("ptx80",))

    def kernel_attributes(self, kernel: Kernel) -> dict[str, Any]:
        return {
            "nvvm.kernel": ir.UnitAttr.get(),
            "nvvm.reqntid": ir.DenseI32ArrayAttr.get([kernel.threads]),
            "nvvm.minctasm": build.parse_attribute("1 : i32"),  # or the assembler spills to fit more blocks
        }

    def device_code(self, module: ir.Module) -> bytes:
        return self.listing(module, "asm").encode()
