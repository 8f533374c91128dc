"""The Vulkan target. Its threads and shared memory are the least that Vulkan guarantees, so every device has them."""

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import gpu

from stepwell.errors import InputError
from stepwell.ir.mlir.context import run_passes, to_bytecode
from stepwell.ir.stage import ModulePass, Pass
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.outline import device_module
from stepwell.targets.gpu.target import GpuTarget
from stepwell.targets.gpu.vulkan.disassemble import disassemble
from stepwell.targets.gpu.vulkan.to_spirv import convert_to_spirv

# The width of a subgroup differs from device to device, so reductions go through shared memory.
PORTABLE = Gpu(subgroup=1, shared_bytes=16 << 10, most_threads=128, multiprocessors=16, multiply_adds=64)


class VulkanTarget(GpuTarget):
    device = "vulkan"
    dialect = "spirv"
    listings = ("asm",)

    def __init__(self, variant: str = "") -> None:
        if variant:
            raise InputError(f"unknown target 'vulkan:{variant}'; there is only `vulkan`")
        super().__init__(PORTABLE, ["vulkan"])

    def device_passes(self) -> Sequence[Pass]:
        return [ModulePass("convert-gpu-to-spirv", convert_to_spirv)]

    def device_code(self, module: ir.Module) -> bytes:
        copy = ir.Module.parse(to_bytecode(module))
        run_passes(copy, "strip-debuginfo", "gpu-module-to-binary")
        (binary,) = (op for op in copy.body.operations if op.operation.name == "gpu.binary")
        return bytes(gpu.ObjectAttr(binary.attributes["objects"][0]).object)

    def listing(self, module: ir.Module, name: str) -> str:
        return disassemble(self.device_code(module)) if device_module(module) else ""
