"""Descriptions of processors: this one, and named levels of an instruction set."""

import functools
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from stepwell.codegen.llvm import Processor
from stepwell.errors import InputError
from stepwell.lowering.description import Core

KIB = 1024


@dataclass(frozen=True)
class Machine:
    processor: Processor
    core: Core


_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_NAMED = {
    "x86-64-v3": ("x86_64-unknown-linux-gnu", "x86-64-v3", _V3),
    "x86-64-v4": ("x86_64-unknown-linux-gnu", "x86-64-v4", _V4),
    "aarch64": ("aarch64-unknown-linux-gnu", "generic", ("neon",)),
}


def describe(processor: Processor, l1_bytes: int = 32 * KIB, l2_bytes: int = 512 * KIB) -> Machine:
    features = processor.features
    if processor.architecture != "x86_64":
        vector_bytes, registers = 16, 32
    else:
        vector_bytes, registers = (64, 32) if "avx512vl" in features else (32 if "avx" in features else 16, 16)
    has_fma = processor.architecture != "x86_64" or "fma" in features
    return Machine(processor, Core(vector_bytes, registers, has_fma, l1_bytes, l2_bytes))


@functools.cache
def find_machine(name: str) -> Machine:
    if name in _NAMED:
        return describe(Processor(*_NAMED[name]))
    if name:
        raise InputError(
            f"unknown target 'cpu:{name}'; the CPU targets are cpu, {', '.join(f'cpu:{n}' for n in _NAMED)}"
        )
    features = llvm.get_host_cpu_features()
    present, absent = (tuple(sorted(name for name in features if features[name] == wanted)) for wanted in (True, False))
    return describe(Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), present, absent), **_cache_sizes())


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for size_file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind, size = (size_file.with_name(field).read_text().strip() for field in ("level", "type", "size"))
        if level in ("1", "2") and kind != "Instruction" and size.endswith("K") and int(size[:-1]):
            sizes[f"l{level}_bytes"] = int(size[:-1]) * KIB
    return sizes
