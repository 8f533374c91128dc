import mmap
import re
from dataclasses import replace

import pytest
import torch
from helpers import assert_same, compile_here
from torch import nn

import stepwell
from stepwell.lowering.description import Core
from stepwell.lowering.schedules.choose_tiling import register_tile
from stepwell.runtime.cpu import features, linker
from stepwell.targets.cpu import machine, target

CORES = {
    "AVX-512": Core(64, 32, True, 48 << 10, 1 << 20),
    "NEON": Core(16, 32, True, 64 << 10, 1 << 20),
    "SSE": Core(16, 16, False, 4 << 10, 16 << 10),
}


def network():
    layers = [
        nn.Conv2d(3, 70, 3, padding=1),
        nn.SiLU(),
        nn.Conv2d(70, 70, 3, 2, 1, groups=70),
        nn.Conv2d(70, 37, 3),
        nn.Flatten(2),
    ]
    return nn.Sequential(*layers, nn.Linear(63, 131), nn.Softmax(-1)).requires_grad_(False), torch.randn(2, 3, 17, 21)


@pytest.mark.parametrize("core", CORES)
def test_tiles_of_other_machines_give_the_same_numbers(core, monkeypatch):
    """LLVM splits or widens their vectors for this machine."""
    monkeypatch.setattr(target, "find_machine", lambda name: replace(machine.find_machine(""), core=CORES[core]))
    compile_here(monkeypatch)
    model, x = network()
    assert_same(stepwell.compile(model, (x,))(x), model(x))

    def live(x, weights):
        return torch.func.functional_call(model, weights, (x,))

    inputs = x, dict(model.named_parameters())
    assert_same(stepwell.compile(live, inputs)(*inputs), model(x))


@pytest.mark.parametrize("core", CORES.values())
def test_register_tile_fits_and_hides_latency(core):
    rows, vectors = register_tile(core, 960, 1536, "f32", is_window=False)
    assert core.latency * core.issue <= rows * vectors < core.registers - vectors


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("x86-64-v3", r"vfmadd\w+\s+%ymm"),
        ("x86-64-v4", r"vfmadd\w+\s+%zmm"),
        ("aarch64", r"fmla\s+v\d+\.4s"),
        ("neoverse-v1", r"fmla\s+z\d+\.s"),
    ],
)
def test_instruction_sets(name, instruction):
    model, x = network()
    assert re.search(instruction, str(stepwell.lower(model, (x,), target=f"cpu:{name}", to="asm")))


@pytest.mark.parametrize("has_dots", [True, False])
def test_the_kernel_says_whether_arm_has_dot_products(has_dots, monkeypatch):
    """LLVM's answer is as on an Arm Linux host, where it never mentions them."""
    monkeypatch.setattr(features.llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(features.llvm, "get_host_cpu_features", lambda: {"neon": True, "fp-armv8": True})
    monkeypatch.setattr(features, "_auxiliary_value", lambda entry: {16: 0b11 | has_dots << 20, 26: 0}[entry])
    monkeypatch.setattr(linker, "architecture", lambda: "aarch64")
    assert bool(machine.find_machine.__wrapped__("").core.multipliers) == has_dots
    assert linker.missing(target.CpuTarget("aarch64-dot").requirements) == ([] if has_dots else ["dotprod"])


def test_the_auxiliary_vector_is_read():
    assert features._auxiliary_value(6) == mmap.PAGESIZE  # AT_PAGESZ


def test_program_for_another_machine_compiles_and_refuses_to_run():
    other = "cpu:aarch64" if linker.architecture() == "x86_64" else "cpu:x86-64-v3"
    program = stepwell.compile(nn.Linear(3, 3), (torch.randn(3),), target=other)
    with pytest.raises(stepwell.StepwellError, match="needs a processor with"):
        program(torch.randn(3))


def test_vectors_of_bf16_with_one_element_past_a_register():
    def run(*inputs):
        return [result for x in inputs for result in (x.clone(), x.masked_fill(x > 0, 2), x.flip(0))]

    inputs = tuple(torch.randn(length).bfloat16() for length in (9, 25))
    program = stepwell.compile(run, inputs, target="cpu:x86-64-v4-dot")
    if not linker.missing(program.parts().artifact.requirements):
        assert_same(program(*inputs), run(*inputs))


def test_a_kernel_with_many_branches_has_its_vectors_converted_before_its_loops(monkeypatch, tmp_path):
    monkeypatch.setattr("stepwell.targets.cpu.many_branches.MANY_BRANCHES", 1)
    compile_here(monkeypatch)
    model, x = nn.Conv2d(19, 19, 3, padding=1, groups=19).eval(), torch.randn(1, 19, 5, 6)
    program = stepwell.compile(model, (x,), dump_dir=tmp_path, dump="passes")
    assert_same(program(x), model(x).detach())
    (dump,) = tmp_path.glob("*-convert-scf-to-cf.mlir")
    assert "cf.cond_br" in dump.read_text() and not re.search(r"= vector\.\w", dump.read_text())
