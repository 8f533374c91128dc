"""Optimize LLVM IR and select instructions, with llvmlite."""

import functools
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLLVM import translate_module_to_llvmir

from stepwell.codegen.float_literals import as_hexadecimal
from stepwell.ir.mlir.context import run_passes

# Conversions are expanded before this point, but x86-64 widens a bf16 just to select it, and then calls this helper
# of compiler-rt, which the process lacks. Such a value is exact, so there is nothing to round.
_NARROW_TO_BF16 = """
@llvm.used = appending global [1 x ptr] [ptr @__truncsfbf2], section "llvm.metadata"
define internal bfloat @__truncsfbf2(float %value) {
  %bits = bitcast float %value to i32
  %high = lshr i32 %bits, 16
  %half = trunc i32 %high to i16
  %result = bitcast i16 %half to bfloat
  ret bfloat %result
}
"""


@dataclass(frozen=True)
class Processor:
    triple: str
    name: str
    features: tuple[str, ...]
    absent: tuple[str, ...] = ()  # features that the processor's name implies but that it lacks, as under a hypervisor
    least_sve_bits: int = 0

    @property
    def required(self) -> tuple[str, ...]:
        """The features that its code cannot run without. A kernel that uses AMX has a twin that does not."""
        return tuple(name for name in self.features if not name.startswith("amx-"))

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]


def configure_process() -> None:
    """Set the options that LLVM has only globally. Call it only in a process that does nothing but compile."""
    # At its default of 65535, the search for addressing modes takes half of the time that a convolution compiles in.
    llvm.set_option("", "-lsr-complexity-limit=512")


@functools.cache
def _machine(processor: Processor, level: int = 2) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join([*(f"+{name}" for name in processor.features), *(f"-{name}" for name in processor.absent)])
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, features, opt=level, reloc="pic", codemodel="small")


def set_data_layout(module: Any, processor: Processor) -> None:
    module.operation.attributes["llvm.target_triple"] = ir.StringAttr.get(processor.triple)
    module.operation.attributes["llvm.data_layout"] = ir.StringAttr.get(str(_machine(processor).target_data))


def translate(module: ir.Module) -> str:
    """Translate a module to the text of LLVM IR.

    The module must hold the llvm dialect alone: anything else crashes the translation.
    """
    run_passes(module, "strip-debuginfo")
    return with_helpers(text_of(module))


def with_helpers(text: str) -> str:
    return text + _NARROW_TO_BF16 if "bfloat" in text else text


def text_of(module: Any) -> str:
    return as_hexadecimal(translate_module_to_llvmir(module.operation))


def optimize(text: str, processor: Processor, level: int = 1, is_lean: bool = False) -> Any:
    """Parse a module and run LLVM's usual pipeline on it, or if `is_lean` only what tidies well-formed loops."""
    module = llvm.parse_assembly(text)
    # The schedule has already vectorized and unrolled, and the plain path is meant to stay plain.
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(_machine(processor), tuning)
    passes = llvm.create_new_module_pass_manager() if is_lean else builder.getModulePassManager()
    if is_lean:
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_instruction_combine_pass()
    passes.run(module, builder)
    return module


def assembly(module: Any, processor: Processor) -> str:
    return str(_machine(processor).emit_assembly(module))


def object_code(module: Any, processor: Processor) -> bytes:
    return bytes(_machine(processor).emit_object(module))


def quick_object_code(text: str, processor: Processor) -> bytes:
    """Compile scalar code with no optimization.

    It uses none of the processor's extensions: at this level LLVM aborts on some copies of AVX-512's masks.
    """
    return bytes(_machine(Processor(processor.triple, "", ()), 0).emit_object(llvm.parse_assembly(text)))
