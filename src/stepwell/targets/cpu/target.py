"""The CPU target: the shared lowering steps, driven by a description of the machine."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch_mlir import ir

from stepwell.codegen import llvm
from stepwell.graph.accelerator import Accelerator
from stepwell.ir.analysis.dots import DotPlan, Operands, ProductShape
from stepwell.ir.loops.function import CHECK, LAUNCH, MEASURE, WORDS
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.stage import ModulePass, Stage, StagedPass, upstream
from stepwell.lowering.choose_schedules import choose_schedules
from stepwell.lowering.description import Core
from stepwell.lowering.emit.code import PREFETCH
from stepwell.lowering.memory.bufferize import BUFFERIZE, FINISH_BUFFERS
from stepwell.lowering.memory.plan_memory import COPY, TEST, plan_memory
from stepwell.lowering.multipliers.lower_multipliers import lower_multipliers
from stepwell.lowering.multipliers.matching import fitting_multipliers
from stepwell.lowering.multipliers.multiplier import Multiplier
from stepwell.lowering.schedules.choose_tiling import register_tile
from stepwell.lowering.schedules.neighbours import Changes, cpu_neighbours
from stepwell.lowering.tile import tile
from stepwell.lowering.vectorize import vectorize
from stepwell.lowering.written.distribute_forall import distribute_forall
from stepwell.lowering.written.lower_vectors import lower_vectors
from stepwell.lowering.written.simplify_written import simplify_written
from stepwell.runtime.cpu import abi
from stepwell.targets.cpu.amx.fallback import choose_between_twins
from stepwell.targets.cpu.amx.passes import convert_amx_to_llvm, has_amx, lower_multipliers_with_amx
from stepwell.targets.cpu.call_libm import call_libm
from stepwell.targets.cpu.calling_convention import apply_calling_convention
from stepwell.targets.cpu.effort import LEAN, ONLY_LAUNCHES, choose_effort
from stepwell.targets.cpu.flush_denormals import flush_denormals
from stepwell.targets.cpu.host import CpuHost
from stepwell.targets.cpu.machine import NAMED, find_machine
from stepwell.targets.cpu.many_branches import convert_scf_to_cf, convert_vector_to_llvm
from stepwell.targets.cpu.mask_odd_bf16 import mask_odd_bf16

_SCALAR = ("func", "arith", "math", "scf", "affine", "ub", "vector", LAUNCH, CHECK, MEASURE)
_TO_BRANCHES = (
    upstream("expand-strided-metadata"),
    upstream("lower-affine"),
    upstream("arith-expand{include-bf16=true}"),  # without it x86-64-v3 calls a helper that the process lacks
    ModulePass("convert-scf-to-cf", convert_scf_to_cf),
)
_FROM_BRANCHES = (
    ModulePass("convert-vector-to-llvm", convert_vector_to_llvm),
    upstream("convert-math-to-llvm"),
    upstream("convert-ub-to-llvm"),
    upstream("finalize-memref-to-llvm"),
    upstream("convert-arith-to-llvm"),
    upstream("convert-func-to-llvm"),
    upstream("convert-cf-to-llvm"),
    upstream("reconcile-unrealized-casts"),
)
TO_LLVM = (*_TO_BRANCHES, *_FROM_BRANCHES)


@dataclass(frozen=True)
class _Preferences:
    core: Core

    @property
    def dots(self) -> tuple[str, ...]:
        """The operand types that the multipliers take packed into words, which the graph passes then arrange."""
        return tuple(dict.fromkeys(types.lhs for types in self._packed if types.rhs != "u8"))

    @property
    def block_dots(self) -> tuple[Operands, ...]:
        return tuple(types for types in self._packed if types.lhs in ("i8", "i16") and types.rhs in ("i8", "u8"))

    @property
    def _packed(self) -> list[Operands]:
        takes = (m.operands for m in self.core.multipliers if m.takes(m.operands, self.core.lanes("i32")))
        return [types for types in takes if types.depth > 1]

    def dot_plan(self, types: Operands, shape: ProductShape) -> DotPlan:
        lanes = self.core.lanes(types.total)
        fastest = next(iter(fitting_multipliers(self.core, types, lanes, shape).values()))
        return DotPlan(fastest.speed(shape), fastest.tile and lanes * fastest.tile[1]) if fastest else DotPlan(0, None)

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
    accelerator: Accelerator | None = None
    dialects: Sequence[Any] = ()
    multipliers: Sequence[Multiplier] = ()  # of its own, which come before the processor's
    launchers: Sequence[tuple[str, str]] = ()  # each accelerator, and the runtime's function that runs its kernels

    def __init__(self, variant: str = "") -> None:
        self.machine = find_machine(variant)

    def __repr__(self) -> str:
        return f"CpuTarget({self.machine})"

    @property
    def requirements(self) -> tuple[str, ...]:
        processor = self.machine.processor
        length = [f"sve{processor.least_sve_bits}"] if processor.least_sve_bits else []
        return (processor.architecture, *processor.required, *length)

    @property
    def preferences(self) -> _Preferences:
        return _Preferences(self._core)

    @property
    def _core(self) -> Core:
        return replace(self.machine.core, multipliers=(*self.multipliers, *self.machine.core.multipliers))

    def stages(self, opt_level: int) -> Sequence[Stage]:
        """List the stages `vector`, `buffers` and `llvm-dialect`.

        The stage `tiles` lies inside the one pass of `vector`, a `StagedPass`, so that the list keeps three entries.
        """
        core, processor = self._core if opt_level else None, self.machine.processor
        to_tiles = [
            ModulePass("choose-schedules", partial(choose_schedules, core=core)),
            ModulePass("tile", partial(tile, core=core)),
        ]
        tiles = Stage("tiles", to_tiles, ("linalg", "stepwell"))
        to_vectors = StagedPass.of("schedule", tiles, ModulePass("vectorize", partial(vectorize, core=core)))
        uses_amx = has_amx(self._core)
        to_buffers = [
            ModulePass("plan-memory", plan_memory),
            ModulePass("simplify-written", simplify_written),
            BUFFERIZE,
            ModulePass(
                "lower-multipliers",
                partial(lower_multipliers_with_amx if uses_amx else lower_multipliers, core=self._core),
            ),
            *FINISH_BUFFERS,
            ModulePass("distribute-forall", distribute_forall),
            ModulePass("lower-vectors", lower_vectors),
        ]
        flush = ModulePass("flush-denormals", partial(flush_denormals, architecture=processor.architecture))
        convention = partial(apply_calling_convention, host=CpuHost, launchers=dict(self.launchers))
        to_llvm = [
            ModulePass("set-data-layout", partial(llvm.set_data_layout, processor=processor)),
            *[ModulePass("choose-effort", choose_effort)] * (opt_level > 0 and not uses_amx),
            *([flush] if opt_level > 1 else []),
            ModulePass("calling-convention", convention),
            ModulePass("call-libm", call_libm),
            *[ModulePass("choose-between-twins", choose_between_twins)] * uses_amx,
            *_TO_BRANCHES,
            *[ModulePass("convert-amx-to-llvm", convert_amx_to_llvm)] * uses_amx,
            *_FROM_BRANCHES,
            *[ModulePass("mask-odd-bf16", mask_odd_bf16)] * ("avx512bf16" in processor.features),
            ModulePass("set-vector-length", self._set_vector_length),
        ]
        return [
            Stage("vector", [to_vectors], (*_SCALAR, "tensor", PREFETCH, WORDS, *(() if opt_level else ("linalg",)))),
            # The llvm dialect is for a multiplier's instructions, and for a function that is written by hand.
            Stage("buffers", to_buffers, (*_SCALAR, "memref", "llvm", "x86", COPY, TEST)),
            Stage("llvm-dialect", to_llvm, ("llvm",)),
        ]

    def without(self, technique: str) -> "CpuTarget":
        changes = {
            "vectorization": {"vector_bytes": 4},
            "tiling": {"registers": 0, "l1_bytes": 1 << 40, "l2_bytes": 1 << 40},
        }
        other = copy.copy(self)
        other.machine = replace(self.machine, core=replace(self.machine.core, **changes.get(technique, {})))  # type: ignore[arg-type]
        return other

    def neighbouring_schedules(self, schedule: Mapping[str, Any]) -> Iterator[Changes]:
        return cpu_neighbours(schedule, self.preferences.core)

    def _set_vector_length(self, module: ir.Module) -> None:
        """State the least length of an SVE register on each function, or LLVM would not use SVE for our vectors."""
        if bits := self.machine.processor.least_sve_bits:
            lengths = build.parse_attribute(f"#llvm.vscale_range<minRange = {bits // 128} : i32, maxRange = 16 : i32>")
            for op in module.body.operations:
                if op.operation.name == "llvm.func":
                    op.attributes["vscale_range"] = lengths

    def listing(self, module: ir.Module, name: str) -> str:
        optimized = self._optimized(module)
        return str(optimized) if name == "llvm-ir" else llvm.assembly(optimized, self.machine.processor)

    def emit(self, module: ir.Module) -> bytes:
        if ONLY_LAUNCHES in module.operation.attributes:
            return llvm.quick_object_code(llvm.translate(module), self.machine.processor)
        return llvm.object_code(self._optimized(module), self.machine.processor)

    def _optimized(self, module: ir.Module) -> Any:
        is_lean = LEAN in module.operation.attributes
        return llvm.optimize(llvm.translate(module), self.machine.processor, is_lean=is_lean)
