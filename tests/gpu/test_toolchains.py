"""The vendors' own assemblers, linkers and headers accept what the targets emit and call."""

import importlib.util
import inspect
import re
import subprocess
from pathlib import Path

import pytest
import torch
from gpu.test_kernels import traced
from helpers import compile_here, file_check
from system_tools import require_compiler, require_tool

import stepwell
from benchmarks import models
from stepwell.runtime import container
from stepwell.runtime.gpu import driver, rocm, rocm_files

# Triton's package has NVIDIA's assembler and AMD's headers.
VENDORS = Path(importlib.util.find_spec("triton").origin).parent / "backends"
MATRIX = {"cuda:sm_80": "mma.sync", "cuda:sm_90": "mma.sync", "cuda:sm_90a": r"mma\.sync|wgmma"}
MATRIX |= dict.fromkeys(("rocm:gfx90a", "rocm:gfx942"), "v_mfma")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def ptxas_report(text, architecture, folder):
    """Assemble some PTX, check that its `wgmma`s stay as they were written, and return what the assembler says."""
    assert ".version 8.0\n" in text  # which a driver for CUDA 12.0 takes, and to which `ptxas` holds the code
    (folder / "all.ptx").write_text(text)
    report = run(VENDORS / "nvidia/bin/ptxas", "-v", f"-arch={architecture}", folder / "all.ptx", "-o", folder / "all")
    assert "serialized" not in report and "injected" not in report
    return report


def assemble_with_no_spills(source, inputs, name, folder):
    """Check that no kernel spills or has a stack, and return the text of them all."""
    text, (family, variant) = str(stepwell.lower(source, inputs, target=name, to="asm")), name.split(":")
    if family == "cuda":
        spills = re.findall(r"(\d+) bytes (?:stack frame|spill)", ptxas_report(text, variant, folder))
    else:
        spills = re.findall(r"\.(?:private_segment_fixed_size|vgpr_spill_count): (\d+)", text)
    assert set(spills) == {"0"}
    return text


def assemble(source, inputs, name, folder):
    """Check that no contraction spills, and return the text of each."""
    text, (family, variant) = str(stepwell.lower(source, inputs, target=name, to="asm")), name.split(":")
    if family == "cuda":
        report = ptxas_report(text, variant, folder)
        spills = re.findall(r"properties for contraction\w+\s+(\d+) bytes stack frame, (\d+) bytes spill", report)
        bodies = re.findall(r"\.entry contraction.*?(?=\.entry|\Z)", text, re.S)
    else:
        spills = re.findall(
            r"\.name: +contraction\w+\s+.private_segment_fixed_size: (\d+).*?\.vgpr_spill_count: (\d+)", text, re.S
        )
        bodies = re.findall(r"^contraction\w+:.*?func_end", text, re.S | re.M)
        require_tool(rocm_files.find_linker() or "ld.lld-22")
        for piece in stepwell.compile(source, inputs, target=name).parts().artifact.code:
            if len(code := container.parse(container.aligned(piece), "")[1][1]):
                linked = rocm_files.link(bytes(code))
                assert (linked[8], linked[16]) == (3, 3)  # ELF's numbers for code object 5, and for a shared object
    assert spills == [("0", "0")] * len(bodies) != []
    return bodies


@pytest.mark.parametrize("name", ["cuda:sm_80", "cuda:sm_90", "rocm:gfx90a"])
def test_half_precision_uses_matrix_instructions(name, tmp_path):
    bodies = assemble(traced("products_bfloat16")[0], None, name, tmp_path)
    assert all(re.search(MATRIX[name], body) for body in bodies)
    assert name.startswith("rocm") or "cp.async" in bodies[0]


def test_a_large_matmul_on_hopper_uses_wgmma(tmp_path):
    x = torch.empty(4096, 4096, dtype=torch.float16)
    (body,) = assemble(torch.mm, (x, x.clone()), "cuda:sm_90a", tmp_path)
    assert "wgmma.mma_async" in body


@pytest.mark.models
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("model", models.MODELS)
def test_benchmark_model(model, dtype, tmp_path):
    module, inputs = models.load(model, pretrained=False)
    exported = torch.export.export(module.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs))
    for name, instruction in MATRIX.items():
        bodies = assemble(exported, None, name, tmp_path)
        assert any(re.search(instruction, body) for body in bodies) == (dtype == torch.float16)


@pytest.mark.models
@pytest.mark.vulkan
@pytest.mark.parametrize("name", ["resnet18", "minilm"])
@torch.no_grad()
def test_pretrained_model_on_vulkan(name):
    model, inputs = models.load(name)
    assert (stepwell.compile(model, inputs, target="vulkan")(*inputs) - model(*inputs)).abs().max() <= 1e-4


def test_spirv_is_valid_and_its_text_assembles(tmp_path):
    (tmp_path / "all.txt").write_text(str(stepwell.lower(traced("expansions")[0], target="vulkan", to="asm")))
    run(require_tool("spirv-as"), "--target-env", "vulkan1.1", tmp_path / "all.txt", "-o", tmp_path / "all.spv")
    run(require_tool("spirv-val"), "--target-env", "vulkan1.1", tmp_path / "all.spv")


@pytest.mark.parametrize(("name", "last"), [("cuda:sm_80", "nvvm"), ("rocm:gfx942", "rocdl"), ("vulkan", "spirv")])
def test_each_stage_is_dumped_and_compiles_onward(name, last, tmp_path, monkeypatch):
    compile_here(monkeypatch)
    x = torch.ones(5, 64)
    final = str(
        stepwell.lower(lambda x: x.softmax(1), (x,), target=name, to="asm", dump_dir=tmp_path, verify_each=True)
    )
    dumps = {path.stem.partition("-")[2]: path for path in tmp_path.glob("*.mlir")}
    file_check(
        dumps["gpu"].read_text(), "CHECK: stepwell.launch\nCHECK: gpu.module\nCHECK: gpu.func\nCHECK: gpu.thread_id"
    )
    assert f"{last}." in dumps[last].read_text()
    for stage in ("vector", "gpu", last):
        assert len(str(stepwell.lower(dumps[stage], target=name, to="asm")).splitlines()) == len(final.splitlines())


def used_calls():
    return set(re.findall(r'[(,] ?"([A-Z][a-z]+[A-Z]\w+)"', inspect.getsource(driver)))


def test_cudas_bindings_have_each_call_with_hips_parameters():
    from cuda.bindings import driver as api

    hips_own, cudas_own = {"GetDevice", "SetDevice", "DeviceGetProperties"}, {"MemAllocAsync", "MemFreeAsync"}
    assert used_calls() == rocm.CALLS.keys() - {*hips_own, "Init", "ModuleLoadData"} | cudas_own
    for name in used_calls() - cudas_own:
        parameters = re.search(r"\((.*)\)", getattr(api, f"cu{name}").__doc__)[1]
        assert len(list(filter(None, parameters.split(",")))) == sum(map(str.islower, rocm.CALLS[name][1])), name


def test_hips_header_declares_each_call_as_it_is_made(tmp_path):
    """The C compiler is the judge of each parameter's kind and size."""
    header = re.sub(
        r"/\*.*?\*/|//[^\n]*|__dparm\(.*?\)",
        "",
        (VENDORS / "amd/include/hip/hip_runtime_api.h").read_text(),
        flags=re.S,
    )
    kinds = {"p": (5, 8), "i": (1, 4), "u": (1, 4), "z": (1, 8), "f": (8, 4)}  # GCC's class of a type, and its size
    lines = [f"{rocm.PROPERTIES_BYTES} == sizeof(hipDeviceProp_tR0600)"]
    lines += [f"{rocm.ARCHITECTURE_OFFSET} == offsetof(hipDeviceProp_tR0600, gcnArchName)"]
    lines += ["hipStreamNonBlocking == 1 && hipStreamCaptureModeThreadLocal == 1 && hipStreamCaptureStatusNone == 0"]
    for name, form in rocm.CALLS.values():
        declared = re.search(rf"hipError_t\s+{name.removesuffix('R0600')}\s*\((.*?)\);", header, re.S)[1]
        types = [
            re.sub(r"\w+(\s*=.*)?$", "", part.strip())
            for part in declared.split(",")
            if part.strip() not in ("", "void")
        ]
        for kind, type in zip(form, types, strict=True):
            value = f"{'*' * kind.isupper()}*({type}*)0"
            lines.append(
                "__builtin_classify_type({0}) == {1} && sizeof({0}) == {2}".format(value, *kinds[kind.lower()])
            )
    checks = "".join(f'_Static_assert({line}, "");\n' for line in lines)
    (tmp_path / "check.c").write_text(f"#include <stddef.h>\n#include <hip/hip_runtime_api.h>\n{checks}")
    run(
        *require_compiler(),
        "-fsyntax-only",
        "-D__HIP_PLATFORM_AMD__",
        "-I",
        VENDORS / "amd/include",
        tmp_path / "check.c",
    )


def test_each_pass_for_vulkan_leaves_ir_that_can_be_verified_and_dumped(tmp_path):
    options = {"target": "vulkan", "dump_dir": tmp_path, "dump": "passes", "verify_each": True}
    stepwell.compile(torch.neg, (torch.ones(5),), **options)
    (dump,) = tmp_path.glob("*-convert-gpu-to-spirv.mlir")
    assert "spirv.mlir.selection" in dump.read_text()
