"""Run any CPU variant's schedules and instruction selection on this machine.

LLVM splits or widens vectors of any length for the host. Only the dot products are the variant's own instructions, and
each is replaced by its arithmetic in the LLVM IR, after Stepwell has selected it. The variant `host` keeps them, since
this machine has its instructions.
"""

import re
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

from fuzz.tiles import tile_products_in, with_spelled_tiles
from stepwell.codegen import llvm
from stepwell.targets.cpu.machine import NAMED, Machine, describe, find_machine

_V3 = NAMED["x86-64-v3"]
_REFUSED = "amx-refused"
# Beside the named targets are one that only a host can be, one whose system refuses it AMX, and this host.
VARIANTS = {
    **{name: describe(processor) for name, processor in NAMED.items()},
    "sse2": describe(replace(_V3, features=("sse2",))),
    _REFUSED: describe(NAMED["sapphirerapids"]),
    "host": find_machine(""),
}
# Caches so small that tiny operands are cut into blocks and passes, as large ones are on a real core.
SMALL_PIECE = 200
SMALL_CACHES = {"l1_bytes": 256, "l2_bytes": 4096}

# For each instruction, as its maker's manual defines it: how the left and the right operand are widened.
_WIDENINGS = {
    "vpdpbusd": ("zext", "sext"),
    "sdot": ("sext", "sext"),
    "pmadd": ("sext", "sext"),
    "dpbf16ps": ("fpext", "fpext"),
    "bfdot": ("fpext", "fpext"),
    "smmla": ("sext", "sext"),
    "bfmmla": ("fpext", "fpext"),
}
_DECLARATION = re.compile(rf"^declare (<.*?>) @llvm\.(\S*?({'|'.join(_WIDENINGS)})\S*?)\((.*)\).*$", re.MULTILINE)
_VECTOR = re.compile(r"<(\d+) x (\w+)>")
_FENCE = re.compile(r'call void asm sideeffect "", .*')  # it names the variant's registers


def _definition(result, name, kind, parameters):
    """A function that adds the products of neighbouring parts to each lane, starting from a total if it takes one."""
    lanes, wide = _VECTOR.fullmatch(result).groups()
    types = [match[0] for match in _VECTOR.finditer(parameters)]
    parts, letter = int(_VECTOR.fullmatch(types[-1])[1]), "f" if wide == "float" else ""
    group, widened, (left, right) = parts // int(lanes), f"<{parts} x {wide}>", _WIDENINGS[kind]
    arguments = [f"{type} %{argument}" for type, argument in zip(types, ("total", "left", "right")[-len(types) :])]
    lines = [
        f"define internal {result} @spelled.{name}({', '.join(arguments)}) alwaysinline {{",
        f"%a = {left} {arguments[-2]} to {widened}",
        f"%b = {right} {arguments[-1]} to {widened}",
    ]
    if kind.endswith("mmla"):  # each operand is two halves, and the lanes take them in all four pairs
        group, narrow, widened, parts = parts // 2, widened, f"<{2 * parts} x {wide}>", 2 * parts
        for operand, halves in (("a", (0, 0, 1, 1)), ("b", (0, 1, 0, 1))):
            picks = ", ".join(f"i32 {half * group + part}" for half in halves for part in range(group))
            lines.append(f"%{operand}2 = shufflevector {narrow} %{operand}, {narrow} poison, <{parts} x i32> <{picks}>")
    lines.append(f"%products = {letter}mul {widened} " + ("%a2, %b2" if kind.endswith("mmla") else "%a, %b"))
    total = "%total" if len(types) == 3 else "zeroinitializer"
    for part in range(group):
        picks = ", ".join(f"i32 {position}" for position in range(part, parts, group))
        lines.append(f"%part{part} = shufflevector {widened} %products, {widened} poison, <{lanes} x i32> <{picks}>")
        lines.append(f"%sum{part} = {letter}add {result} {total}, %part{part}")
        total = f"%sum{part}"
    return "\n".join([*lines, f"ret {result} {total}", "}"])


def _with_arithmetic(text):
    """LLVM IR with no instruction that is particular to a processor."""
    for declaration in list(_DECLARATION.finditer(text)):
        name = declaration[2]
        text = text.replace(declaration[0], _definition(*declaration.groups()))
        text = text.replace(f"@llvm.{name}(", f"@spelled.{name}(")
    return _FENCE.sub("", text)


def run_jobs_here(jobs, announce=lambda step: None, done=lambda number, outcome: None):
    """A stand-in for the pool of workers, so that patches in this process reach the compiler."""
    outcomes = [job.run(announce) for job in jobs]
    for item in enumerate(outcomes):
        done(*item)
    return outcomes


@contextmanager
def compiling_here():
    """While this is entered, the compiler runs in this process, with no cache."""
    with (
        # Not through `os.environ`, which threads of Mesa's Vulkan driver read: a change under them can crash.
        patch("stepwell.driver.cache.limit", lambda: 0),
        patch("stepwell.driver.compilation.run_jobs", run_jobs_here),
        patch("stepwell.driver.compilation.warm_up", lambda *count: None),
        patch("stepwell.api.warm_up", lambda *count: None),
    ):
        yield


@contextmanager
def compiling_as(variant, has_small_caches=False):
    """Make the target `cpu` compile as a variant does, and yield a count of the dot products that it selects."""
    machine, selected, translate = VARIANTS[variant], Counter(), llvm.translate
    core = replace(machine.core, **SMALL_CACHES) if has_small_caches else machine.core
    guest = Machine(find_machine("").processor, core)

    def translate_for_host(module):
        text = translate(module)
        selected.update(declaration[2] for declaration in _DECLARATION.finditer(text))
        if products := tile_products_in(text):
            selected.update(products)
            llvm.object_code(
                llvm.optimize(text, machine.processor), machine.processor
            )  # it must find eight tiles enough
        return text if variant == "host" else with_spelled_tiles(_with_arithmetic(text), variant != _REFUSED)

    replacements = {
        "stepwell.targets.cpu.target.find_machine": lambda name: guest,
        "stepwell.codegen.llvm.translate": translate_for_host,
    }
    if has_small_caches:  # then small work is also cut into many pieces
        replacements["stepwell.lowering.description.Core.least_tile_work"] = SMALL_PIECE
    with compiling_here(), ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(patch(name, replacement))
        yield selected


def with_cores(count):
    """While this is entered, a call in this process really uses up to that many threads, whatever the machine has."""
    return patch("stepwell.runtime.cpu.team._cpus", count)
