"""Plug-in targets that the kit must fail."""

import ctypes
from dataclasses import replace

from stepwell.ir.mlir.context import all_operations
from stepwell.sdk.runtime import CpuExecutable
from stepwell.sdk.targets import CpuTarget, ModulePass, UnsupportedError


def skip_additions(module):
    for op in all_operations(module):
        if op.name == "arith.addf":
            op.results[0].replace_all_uses_with(op.operands[0])


def refuse(module):
    raise UnsupportedError("not on this chip")


class CrashingRuntime(CpuExecutable):
    def restore(self, blocks):
        ctypes.string_at(0)


class Spoiled(CpuTarget):
    def __init__(self, variant):
        super().__init__()
        self.variant = variant
        vars(self).update({"crashing": {"device": "crashing"}, "typed": {"listings": "asm"}}.get(variant, {}))
        vars(self).update({"twice": {"listings": ("vector",)}, "homeless": {"device": "nowhere"}}.get(variant, {}))

    def stages(self, opt_level):
        first, *rest = super().stages(opt_level)
        fault = ModulePass("fault", {"wrong": skip_additions, "refusing": refuse}.get(self.variant, lambda _: None))
        return [replace(first, passes=[*first.passes, fault]), *rest]


class Bare:
    device = "cpu"

    def __init__(self, variant):
        pass
