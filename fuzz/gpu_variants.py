"""Run the GPU targets' kernels: on this machine's devices, or under the emulator of the tests.

A schedule depends on how many multiprocessors there are to fill. Each target therefore also comes with a tiny device,
on which small operands get the large tiles, and with a huge one, on which their work is spread over many blocks.
"""

import importlib
import re
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from fuzz.variants import compiling_here
from stepwell.codegen import llvm
from stepwell.runtime.executable import find_runtime
from stepwell.targets import find_target
from stepwell.targets.gpu.target import GpuTarget

EMULATED = ("cuda:sm_80", "cuda:sm_90a", "rocm:gfx90a", "rocm:gfx942")
REAL = ("vulkan", "cuda", "rocm")  # the sweep has run on no device but Mesa's software driver for Vulkan
_DEVICES = {
    "": lambda gpu: gpu,
    "-tiny": lambda gpu: replace(gpu, multiprocessors=1, matrix=gpu.matrix[-1:]),  # with only its best instruction
    "-huge": lambda gpu: replace(gpu, multiprocessors=2048),
}
_INSTRUCTION = re.compile(r"(?:nvvm\.|amdgcn\.|\b)(mma\.m16|wgmma\.mma_async|mfma\.)")
_TESTS = str(Path(__file__).parents[1] / "tests")


@dataclass(frozen=True)
class GpuVariant:
    target: str
    device: str  # a key of `_DEVICES`

    def missing(self):
        """What this machine lacks to run the variant, or nothing."""
        if self.target in EMULATED:
            return None
        target = find_target(self.target)
        return find_runtime(target.device).missing(target.requirements)


GPU_VARIANTS = {target + device: GpuVariant(target, device) for target in (*REAL, *EMULATED) for device in _DEVICES}


def _emulation():
    if _TESTS not in sys.path:
        sys.path.append(_TESTS)
    return importlib.import_module("gpu.emulation")


@contextmanager
def compiling_for(variant):
    """Give the GPU targets a variant's device, and yield a count of the matrix instructions that they select."""
    selected, translate, initialize = Counter(), llvm.text_of, GpuTarget.__init__

    def translate_and_count(module):
        text = translate(module)
        selected.update({instruction.partition(".")[0] for instruction in _INSTRUCTION.findall(text)})
        return text

    def initialize_resized(target, *arguments):
        initialize(target, *arguments)
        target.gpu = _DEVICES[variant.device](target.gpu)

    with compiling_here(), pytest.MonkeyPatch.context() as patches:
        patches.setattr(llvm, "text_of", translate_and_count)
        patches.setattr(GpuTarget, "__init__", initialize_resized)
        if variant.target in EMULATED:
            _emulation().emulate(patches)
        yield selected
