"""The CPU target: the shared lowering steps, driven by a description of the machine."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from stepwell.codegen import llvm
from stepwell.ir.context import run_passes
from stepwell.ir.function import CHECK, LAUNCH, MEASURE
from stepwell.ir.poly import Size
from stepwell.ir.stage import Stage
from stepwell.lowering.bufferize import bufferize_kernels
from stepwell.lowering.description import Core
from stepwell.lowering.plan_memory import COPY, TEST, plan_memory
from stepwell.lowering.schedule import schedule_kernels
from stepwell.lowering.tiling import register_tile
from stepwell.targets.cpu.call_libm import call_libm
from stepwell.targets.cpu.calling_convention import apply_calling_convention
from stepwell.targets.cpu.machine import find_machine

_SCALAR = ("func", "arith", "math", "scf", "affine", "ub", "vector", LAUNCH, CHECK, MEASURE)
_TO_LLVM = (
    "expand-strided-metadata",
    "lower-affine",
    "arith-expand{include-bf16=true}",  # without it x86-64-v3 calls a helper that the process lacks
    "convert-scf-to-cf",
    "convert-vector-to-llvm",
    "convert-math-to-llvm",
    "convert-ub-to-llvm",
    "finalize-memref-to-llvm",
    "convert-arith-to-llvm",
    "convert-func-to-llvm",
    "convert-cf-to-llvm",
    "reconcile-unrealized-casts",
)


@dataclass(frozen=True)
class _Preferences:
    core: Core

    def lanes(self, type: str) -> int:
        return self.core.lanes(type)

    def panel(self, rows: Size, columns: Size, type: str, is_window: bool) -> int:
        return self.core.lanes(type) * register_tile(self.core, rows, columns, type, is_window)[1]

    def longest_fused_row(self) -> int:
        return self.core.l2_bytes // 2


class CpuTarget:
    device = "cpu"
    listings = ("llvm-ir", "asm")

    def __init__(self, variant: str = "") -> None:
        self.machine = find_machine(variant)

    @property
    def requirements(self) -> tuple[str, ...]:
        return (self.machine.processor.architecture, *self.machine.processor.features)

    @property
    def preferences(self) -> _Preferences:
        return _Preferences(self.machine.core)

    def stages(self, opt_level: int) -> Sequence[Stage]:
        core = self.machine.core if opt_level else None
        on_tensors = (*_SCALAR, "tensor", "stepwell.prefetch", *(() if opt_level else ("linalg",)))
        return [
            Stage("vector", lambda module: schedule_kernels(module, core), on_tensors),
            Stage("buffers", _to_buffers, (*_SCALAR, "memref", COPY, TEST)),
            Stage("llvm-dialect", self._to_llvm, ("llvm",)),
        ]

    def _to_llvm(self, module: ir.Module) -> None:
        module.operation.attributes["llvm.target_triple"] = ir.StringAttr.get(self.machine.processor.triple)
        module.operation.attributes["llvm.data_layout"] = ir.StringAttr.get(llvm.data_layout(self.machine.processor))
        apply_calling_convention(module)
        call_libm(module)
        run_passes(module, *_TO_LLVM)

    def listing(self, module: ir.Module, name: str) -> str:
        optimized = llvm.optimize(llvm.translate(module), self.machine.processor)
        return str(optimized) if name == "llvm-ir" else llvm.assembly(optimized, self.machine.processor)

    def emit(self, module: ir.Module) -> bytes:
        return llvm.object_code(llvm.optimize(llvm.translate(module), self.machine.processor), self.machine.processor)


def _to_buffers(module: ir.Module) -> None:
    plan_memory(module)
    bufferize_kernels(module)
