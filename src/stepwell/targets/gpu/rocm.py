"""AMD's CDNA GPUs, through ROCDL to an object file. None of this has run on one."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.codegen import llvm
from stepwell.errors import InputError
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.stage import ModulePass, Pass
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.runtime.gpu.rocm import RocmExecutable
from stepwell.targets.gpu.code import EXP2, SHUFFLE
from stepwell.targets.gpu.contraction.multipliers import MFMA
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.outline import device_module
from stepwell.targets.gpu.to_llvm import LlvmGpuTarget, coordinate, plain

WAVEFRONT = 64
CODE_OBJECT_VERSION = 5  # which ROCm 6.0 loads. LLVM's default of 6 needs ROCm 6.3.
NAMED = {
    "gfx90a": Gpu(WAVEFRONT, 64 << 10, 1024, 104, 64, (("mfma", 512),), has_exp2=True),
    "gfx942": Gpu(WAVEFRONT, 64 << 10, 1024, 304, 128, (("mfma", 1024),), has_exp2=True),
}


def _shuffle(op: Any, operands: list[Value]) -> Sequence[Value]:
    """Lower a shuffle to `ds_bpermute`, which takes a lane's number times four, and ignores the bits above."""
    thread = build.value("rocdl.workitem.id.x", [], "i32")
    other = build.value("arith.xori", [thread, build.constant(op.attributes["distance"].value, "i32")], "i32")
    lane = build.value("arith.andi", [other, build.constant(WAVEFRONT - 1, "i32")], "i32")
    address = build.value("arith.muli", [lane, build.constant(4, "i32")], "i32")
    return [build.value("rocdl.ds_bpermute", [address, *operands], "i32")]


def _mfma(op: Any, operands: list[Value]) -> Sequence[Value]:
    name = "rocdl.mfma.f32.16x16x16f16"
    if str(operands[0].type.element_type) == "bf16":
        name = "rocdl.mfma.f32.16x16x16bf16.1k"
        operands[:2] = [build.value("arith.bitcast", [operand], "vector<4xi16>") for operand in operands[:2]]
    none = build.parse_attribute("0 : i32")
    return plain(name, cbsz=none, abid=none, blgp=build.parse_attribute("#rocdl<mfma_perm_b none>"))(op, operands)


_LOWERINGS = {
    "gpu.thread_id": coordinate("rocdl.workitem.id.x"),
    "gpu.block_id": coordinate("rocdl.workgroup.id.x"),
    "gpu.barrier": plain("rocdl.barrier"),
    SHUFFLE: _shuffle,
    EXP2: lambda op, operands: [build.intrinsic("llvm.amdgcn.exp2", operands, op.result.type)],
    MFMA: _mfma,
}


def _set_code_object_version(module: ir.Module) -> None:
    if device := device_module(module):
        flag = f'#llvm.mlir.module_flag<error, "amdhsa_code_object_version", {100 * CODE_OBJECT_VERSION} : i32>'
        with ir.InsertionPoint(device.regions[0].blocks[0]):
            build.operation("llvm.module_flags", flags=build.parse_attribute(f"[{flag}]"))


class RocmTarget(LlvmGpuTarget):
    device = "rocm"
    dialect = "rocdl"
    variants = tuple(NAMED)
    lowerings = _LOWERINGS

    def __init__(self, variant: str = "") -> None:
        """Choose a GPU by its name. With no name, take the one that this machine runs, or else the first."""
        variant = variant or RocmExecutable.best_of(self.variants)
        if variant not in NAMED:
            raise InputError(
                f"unknown target 'rocm:{variant}'; the ROCm targets are rocm, rocm:{', rocm:'.join(NAMED)}"
            )
        super().__init__(NAMED[variant], [variant])
        self.name, self.processor = f"rocm:{variant}", llvm.Processor("amdgcn-amd-amdhsa", variant, ())

    def kernel_attributes(self, kernel: Kernel) -> dict[str, Any]:
        return {"rocdl.kernel": ir.UnitAttr.get(), "rocdl.flat_work_group_size": f"{kernel.threads},{kernel.threads}"}

    def device_passes(self) -> Sequence[Pass]:
        return [*super().device_passes(), ModulePass("set-code-object-version", _set_code_object_version)]

    def device_code(self, module: ir.Module) -> bytes:
        """An object file for the device. Linking it takes `lld`, which comes with ROCm, so the runtime does that."""
        return llvm.object_code(self.optimized(module), self.processor)
