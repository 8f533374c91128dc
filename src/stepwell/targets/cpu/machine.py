"""Descriptions of processors: this one, and named levels of an instruction set."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import llvmlite.binding as llvm

from stepwell.codegen.llvm import Processor
from stepwell.errors import InputError
from stepwell.lowering.description import Core
from stepwell.runtime.cpu.features import host_features, may_use_amx
from stepwell.targets.cpu.multipliers import multipliers_of

KIB = 1024


@dataclass(frozen=True)
class Machine:
    processor: Processor
    core: Core


_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_DOTS, _AMX = ("avx512vnni", "avx512bf16"), ("amx-tile", "amx-int8", "amx-bf16")
NAMED = {
    "x86-64-v3": Processor("x86_64-unknown-linux-gnu", "x86-64-v3", _V3),
    "x86-64-v4": Processor("x86_64-unknown-linux-gnu", "x86-64-v4", _V4),
    "x86-64-v4-dot": Processor("x86_64-unknown-linux-gnu", "x86-64-v4", (*_V4, *_DOTS)),
    "alderlake": Processor("x86_64-unknown-linux-gnu", "x86-64-v3", (*_V3, "avxvnni")),
    "sapphirerapids": Processor("x86_64-unknown-linux-gnu", "x86-64-v4", (*_V4, *_DOTS, *_AMX)),
    "aarch64": Processor("aarch64-unknown-linux-gnu", "generic", ("neon",)),
    "aarch64-dot": Processor("aarch64-unknown-linux-gnu", "generic", ("neon", "dotprod")),
    "neoverse-v1": Processor("aarch64-unknown-linux-gnu", "generic", ("neon", "sve"), least_sve_bits=256),
    "neoverse-v2": Processor("aarch64-unknown-linux-gnu", "generic", ("neon", "dotprod", "i8mm", "bf16")),
}
# Of an x86-64 host's features, those that its code may use. A program that needed the rest, such as one maker's
# instructions for hashing or for power, would be refused by machines that can run it.
_USEFUL = {*_V4, *"64bit cmov crc32 cx8 cx16 fxsr mmx popcnt sahf sse sse2 sse3 sse4.1 sse4.2 ssse3 xsave".split()}
_USEFUL |= {"avxvnni", *_DOTS}


def describe(processor: Processor, l1_bytes: int = 32 * KIB, l2_bytes: int = 512 * KIB) -> Machine:
    features = processor.features
    if processor.architecture != "x86_64":
        vector_bytes, registers = max(16, processor.least_sve_bits // 8), 32
    else:
        vector_bytes, registers = (64, 32) if "avx512vl" in features else (32 if "avx" in features else 16, 16)
    has_fma = processor.architecture != "x86_64" or "fma" in features
    multipliers = multipliers_of(processor, vector_bytes)
    constraint = "v" if processor.architecture == "x86_64" else ""  # on Arm a fence saves no register
    core = Core(vector_bytes, registers, has_fma, l1_bytes, l2_bytes)
    return Machine(processor, replace(core, multipliers=multipliers, register_constraint=constraint))


@functools.cache
def find_machine(name: str) -> Machine:
    if name in NAMED:
        return describe(NAMED[name])
    if name:
        raise InputError(
            f"unknown target 'cpu:{name}'; the CPU targets are cpu, {', '.join(f'cpu:{n}' for n in NAMED)}"
        )
    features = host_features()
    is_x86 = llvm.get_process_triple().startswith("x86_64")
    useful = _USEFUL.union(_AMX if features.get("amx-tile") and may_use_amx() else ())
    present = tuple(sorted(name for name in features if features[name] and (name in useful or not is_x86)))
    absent = tuple(sorted(set(features) - set(present)))
    return describe(Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), present, absent), **_cache_sizes())


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for size_file in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind, size = (size_file.with_name(field).read_text().strip() for field in ("level", "type", "size"))
        if level in ("1", "2") and kind != "Instruction" and size.endswith("K") and int(size[:-1]):
            sizes[f"l{level}_bytes"] = int(size[:-1]) * KIB
    return sizes
