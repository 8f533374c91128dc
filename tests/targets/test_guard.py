"""The check of the processor in an object file's `open`, on this processor and on those that QEMU imitates."""

import platform
import subprocess

import llvmlite.binding as binding
import pytest
from system_tools import require_compiler, require_tool

from stepwell.codegen import llvm
from stepwell.runtime.cpu.features import ARM_CAPABILITIES, AT_HWCAP, host_features
from stepwell.targets.cpu import machine
from stepwell.targets.cpu.standalone.glue import UNCHECKED_OPEN
from stepwell.targets.cpu.standalone.guard import X86_CAPABILITIES, guard

X86, ARM = "x86_64", "aarch64"


def build(folder, architecture, processors):
    """Link a guard for each processor into one program, which prints the names of those that let it pass."""
    compiler, calls, objects = require_compiler(architecture), "", []
    for number, (name, processor) in enumerate(processors.items()):
        module = binding.parse_assembly(guard(f"open{number}", processor))
        module.triple = processor.triple
        for function in module.functions:
            if not function.is_declaration and function.name != f"open{number}":
                function.linkage = "internal"
        objects.append(folder / f"{number}.o")
        objects[-1].write_bytes(llvm.object_code(module, processor))
        calls += f'int open{number}(char *, int, void **); if (!open{number}("", 1, &model)) puts("{name}");\n'
    opener = f"int {UNCHECKED_OPEN}(char *path, int threads, void **model) {{ return 0; }}"
    (folder / "main.c").write_text(f"#include <stdio.h>\n{opener}\nint main(void) {{ void *model; {calls} }}")
    subprocess.run([*compiler, folder / "main.c", *objects, "-o", folder / "main"], check=True)
    return folder / "main"


def passing(*command):
    return set(subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split())


def variants(architecture):
    return {name: processor for name, processor in machine.NAMED.items() if processor.architecture == architecture}


def test_each_feature_of_x86_is_needed(tmp_path):
    program, emulator = build(tmp_path, X86, variants(X86)), require_tool("qemu-x86_64")
    assert "x86-64-v3" in passing(emulator, "-cpu", "Haswell", program)
    for lacking in "avx avx2 bmi2 f16c fma abm movbe xsave popcnt cx16".split():  # `abm` is LLVM's `lzcnt`
        assert not passing(emulator, "-cpu", f"Haswell,-{lacking}", program), lacking
    for processor in ("Nehalem", "qemu64"):
        assert not passing(emulator, "-cpu", processor, program)


def test_each_feature_of_arm_is_needed(tmp_path):
    program, emulator = build(tmp_path, ARM, variants(ARM)), require_tool("qemu-aarch64")
    expected = {
        "cortex-a72": {"aarch64"},
        "neoverse-n1": {"aarch64", "aarch64-dot"},
        "a64fx": {"aarch64", "neoverse-v1"},
        "max,sve128=on": {"aarch64", "aarch64-dot", "neoverse-v2"},
        "max": {"aarch64", "aarch64-dot", "neoverse-v1", "neoverse-v2"},
    }
    assert {processor: passing(emulator, "-cpu", processor, program) for processor in expected} == expected


def test_the_guard_agrees_with_llvm_about_this_processor(tmp_path):
    host, present = machine.find_machine("").processor, host_features()
    names = X86_CAPABILITIES if platform.machine() == X86 else ARM_CAPABILITIES.keys() & present.keys()
    processors = {name: llvm.Processor(host.triple, "generic", (name,)) for name in names} | {"host": host}
    assert passing(build(tmp_path, None, processors)) == {"host", *filter(present.get, names)}


def test_no_feature_of_a_variant_is_unknown():
    assert machine._USEFUL.union(*(p.required for p in variants(X86).values())) <= X86_CAPABILITIES.keys()
    assert set().union(*(p.features for p in variants(ARM).values())) <= ARM_CAPABILITIES.keys()


@pytest.mark.parametrize("architecture", [X86, ARM])
def test_the_bits_are_those_of_the_systems_headers(architecture):
    """QEMU has no AVX-512, so this is what holds the bits for VNNI and bf16."""
    if architecture == X86:
        header, names = "cpuid.h", {"cx8": "cmpxchg8b", "cx16": "cmpxchg16b", "fxsr": "fxsave", "crc32": "sse4_2"}
        names |= {"sahf": "lahf_lm", "64bit": "lm", "sse4.1": "sse4_1", "sse4.2": "sse4_2"}
        bits = {f"bit_{names.get(name, name).upper()}": bit for name, (_, bit) in X86_CAPABILITIES.items()}
    else:
        header, names = "asm/hwcap.h", {"fp-armv8": "fp", "neon": "asimd", "crc": "crc32", "lse": "atomics"}
        names |= {"fullfp16": "asimdhp", "dotprod": "asimddp"}
        bits = {
            f"HWCAP{'' if entry == AT_HWCAP else 2}_{names.get(name, name).upper()}": bit
            for name, (entry, bit) in ARM_CAPABILITIES.items()
        }
    checks = "".join(f'_Static_assert((unsigned){name} == 1u << {bit}, "{name}");\n' for name, bit in bits.items())
    command = [*require_compiler(architecture), "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=f"#include <{header}>\n{checks}", capture_output=True, text=True)
    assert not done.returncode, done.stderr
