"""The CPU target: the shared lowering steps, driven by a description of the machine."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch_mlir import ir

from stepwell.codegen import llvm
from stepwell.ir.loops.function import CHECK, DOT, LAUNCH, MEASURE, WORDS
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.stage import ModulePass, Stage, upstream
from stepwell.lowering.description import Core
from stepwell.lowering.memory.bufferize import BUFFERIZE_KERNELS
from stepwell.lowering.memory.plan_memory import COPY, TEST, plan_memory
from stepwell.lowering.schedule import schedule_kernels
from stepwell.lowering.schedules.tiling import register_tile
from stepwell.runtime.cpu import abi
from stepwell.targets.cpu.call_libm import call_libm
from stepwell.targets.cpu.calling_convention import apply_calling_convention
from stepwell.targets.cpu.flush_denormals import flush_denormals
from stepwell.targets.cpu.host import CpuHost
from stepwell.targets.cpu.machine import NAMED, find_machine
from stepwell.targets.cpu.select_dots import select_dots

_SCALAR = ("func", "arith", "math", "scf", "affine", "ub", "vector", LAUNCH, CHECK, MEASURE, DOT)
_TO_BUFFERS = (ModulePass("plan-memory", plan_memory), *BUFFERIZE_KERNELS)
TO_LLVM = (
    upstream("expand-strided-metadata"),
    upstream("lower-affine"),
    upstream("arith-expand{include-bf16=true}"),  # without it x86-64-v3 calls a helper that the process lacks
    upstream("convert-scf-to-cf"),
    upstream("convert-vector-to-llvm"),
    upstream("convert-math-to-llvm"),
    upstream("convert-ub-to-llvm"),
    upstream("finalize-memref-to-llvm"),
    upstream("convert-arith-to-llvm"),
    upstream("convert-func-to-llvm"),
    upstream("convert-cf-to-llvm"),
    upstream("reconcile-unrealized-casts"),
)


@dataclass(frozen=True)
class _Preferences:
    core: Core
    dots: tuple[str, ...]

    def lanes(self, type: str) -> int:
        return self.core.lanes(type)

    def panel(self, rows: Size, columns: Size, type: str, is_window: bool) -> int:
        return self.core.lanes(type) * register_tile(self.core, rows, columns, type, is_window)[1]

    def longest_fused_row(self) -> int:
        return self.core.l2_bytes // 2


class CpuTarget:
    device = "cpu"
    listings = ("llvm-ir", "asm")
    variants: Sequence[str] = tuple(NAMED)
    runtime_functions: Sequence[str] = abi.FUNCTIONS
    launchers: Sequence[tuple[str, str]] = ()  # each accelerator, and the runtime's function that runs its kernels

    def __init__(self, variant: str = "") -> None:
        self.machine = find_machine(variant)

    def __repr__(self) -> str:
        return f"CpuTarget({self.machine})"

    @property
    def requirements(self) -> tuple[str, ...]:
        processor = self.machine.processor
        length = [f"sve{processor.least_sve_bits}"] if processor.least_sve_bits else []
        return (processor.architecture, *processor.features, *length)

    @property
    def preferences(self) -> _Preferences:
        return _Preferences(self.machine.core, tuple(self.machine.dots))

    def stages(self, opt_level: int) -> Sequence[Stage]:
        core = self.machine.core if opt_level else None
        on_tensors = (*_SCALAR, "tensor", "stepwell.prefetch", WORDS, *(() if opt_level else ("linalg",)))
        layout = ModulePass("set-data-layout", lambda module: llvm.set_data_layout(module, self.machine.processor))
        convention = partial(apply_calling_convention, host=CpuHost, launchers=dict(self.launchers))
        calls = ModulePass("calling-convention", convention), ModulePass("call-libm", call_libm)
        dots = partial(select_dots, instructions=self.machine.dots, lanes=self.machine.core.lanes("i32"))
        flush = partial(flush_denormals, architecture=self.machine.processor.architecture)
        selection = [ModulePass("select-dots", dots), *[ModulePass("flush-denormals", flush)] * (opt_level > 1)]
        length = ModulePass("set-vector-length", self._set_vector_length)
        return [
            Stage("vector", [ModulePass("schedule", lambda module: schedule_kernels(module, core))], on_tensors),
            # The llvm dialect is for a function that is written by hand.
            Stage("buffers", _TO_BUFFERS, (*_SCALAR, "memref", "llvm", COPY, TEST)),
            Stage("llvm-dialect", [layout, *selection, *calls, *TO_LLVM, length], ("llvm",)),
        ]

    def without(self, technique: str) -> "CpuTarget":
        changes = {
            "vectorization": {"vector_bytes": 4},
            "tiling": {"registers": 0, "l1_bytes": 1 << 40, "l2_bytes": 1 << 40},
        }
        other = copy.copy(self)
        other.machine = replace(self.machine, core=replace(self.machine.core, **changes.get(technique, {})))  # type: ignore[arg-type]
        return other

    def _set_vector_length(self, module: ir.Module) -> None:
        """LLVM uses SVE for vectors of a fixed length only in a function that states the least length of a register."""
        if bits := self.machine.processor.least_sve_bits:
            lengths = build.parse_attribute(f"#llvm.vscale_range<minRange = {bits // 128} : i32, maxRange = 16 : i32>")
            for op in module.body.operations:
                if op.operation.name == "llvm.func":
                    op.attributes["vscale_range"] = lengths

    def listing(self, module: ir.Module, name: str) -> str:
        optimized = llvm.optimize(llvm.translate(module), self.machine.processor)
        return str(optimized) if name == "llvm-ir" else llvm.assembly(optimized, self.machine.processor)

    def emit(self, module: ir.Module) -> bytes:
        return llvm.object_code(llvm.optimize(llvm.translate(module), self.machine.processor), self.machine.processor)
