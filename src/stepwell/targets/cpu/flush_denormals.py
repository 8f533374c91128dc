"""Treat denormals as zero while a kernel multiplies matrices, since many processors take a hundred cycles for each.

The kernel puts its thread's mode back before it returns.
"""

from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir import build
from stepwell.lowering.emit.kernel import MULTIPLIES

_X86_FLAGS = 0x8040  # in MXCSR: flush results, and read operands as zero
_ARM_FLAGS = 1 << 24  # in FPCR: both


def flush_denormals(module: ir.Module, architecture: str) -> None:
    for func in kernels(module):
        if MULTIPLIES in func.attributes and architecture in _MODES:
            body = func.regions[0].blocks[0]
            with ir.InsertionPoint.at_block_begin(body), func.location:
                mode = _MODES[architecture]()
                old = mode.read()
                mode.write(build.value("arith.ori", [old, build.constant(mode.flags, str(old.type))], old.type))
            with ir.InsertionPoint.at_block_terminator(body), func.location:
                mode.write(old)


class _X86:
    flags = _X86_FLAGS

    def __init__(self) -> None:
        one = build.constant(1, "i32")
        self._word = build.value("llvm.alloca", [one], "!llvm.ptr", elem_type=ir.TypeAttr.get(one.type))

    def read(self) -> Any:
        build.intrinsic("llvm.x86.sse.stmxcsr", [self._word])
        return build.value("llvm.load", [self._word], "i32")

    def write(self, value: Any) -> None:
        build.operation("llvm.store", [value, self._word])
        build.intrinsic("llvm.x86.sse.ldmxcsr", [self._word])


class _Arm:
    flags = _ARM_FLAGS

    def read(self) -> Any:
        return build.intrinsic("llvm.aarch64.get.fpcr", [], build.parse_type("i64"))

    def write(self, value: Any) -> None:
        build.intrinsic("llvm.aarch64.set.fpcr", [value])


_MODES: dict[str, type[_X86 | _Arm]] = {"x86_64": _X86, "aarch64": _Arm}
