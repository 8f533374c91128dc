"""The runtime on the least that each vendor's documents promise: the oldest drivers, and Vulkan's required limits."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gpu.test_kernels import traced
from helpers import assert_same, run_script
from system_tools import require_compiler
from torch import nn

import stepwell
from stepwell.runtime.gpu import rocm_files, vulkan

SLOW = ("rows", "columns", "expansions")
# From the table "Required Limits" in Vulkan's specification.
REQUIRED_LIMITS = {
    "max-compute-invocations-per-workgroup": 128,
    "max-compute-workgroup-size-x": 128,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffers-per-shader-stage": 4,
    "max-storage-buffer-binding-size": 2**27,
    "max-uniform-buffer-binding-size": 16384,
    "max-dynamic-uniform-buffers-per-pipeline-layout": 8,
    "max-bind-groups": 4,
    "max-buffer-size": 2**30,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
}


@pytest.mark.parametrize(("name", "library"), [("cuda:sm_80", "libcuda.so.1"), ("rocm:gfx942", "libamdhip64.so.6")])
def test_a_program_runs_through_the_oldest_drivers_interface(name, library, emulated, tmp_path):
    require_compiler()
    model = nn.Sequential(nn.Embedding(11, 9), nn.Linear(9, 70), nn.LayerNorm(70), nn.Linear(70, 5))
    ids, shapes = torch.arange(9), ({0: torch.export.Dim.DYNAMIC},)
    stepwell.compile(model, (ids,), dynamic_shapes=shapes, target=name).save(tmp_path / "model.stepwell")
    script = f"""
        import gc, os, sys
        from pathlib import Path
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import numpy as np
        import stepwell
        from gpu.native_driver import NativeDriver
        from stepwell.runtime.gpu import rocm
        from stepwell.runtime.program import caller_of

        folder = Path({str(tmp_path)!r})
        driver, rocm.link = NativeDriver(folder / {library!r}), lambda code: code + bytes(1)
        driver.device = 1
        program = stepwell.load(folder / "model.stepwell")
        results = [program(np.arange(count)) for count in (2, 2, 2, 9, 9, 9, 9)]
        assert all(kernel.seconds > 0 for kernel in program.profile(np.arange(9)).kernels)

        # A framework names a stream by a number, which is 0 for the default one.
        caller, ids = caller_of(program), np.arange(9)
        code = caller.executable.taking([True, True])
        for stream in (0, 2**46):
            code.stream, output = lambda: stream, np.zeros((9, 5), np.float32)
            for count in (2, 9, 9, 9, 9):
                output.fill(0)
                code.run(code.sizes((count,)), [ids.ctypes.data, output.ctypes.data], None, caller.weights, 1)
            assert np.array_equal(output, results[-1])

        if not os.fork():
            driver.calls.clear()
            try:
                stepwell.load(folder / "model.stepwell")
            except stepwell.RunError as error:
                os._exit("forked" not in str(error) or len(driver.calls))
            os._exit(1)
        assert os.wait()[1] == 0, "a forked process must be refused before it calls the driver"

        del program, caller, code
        gc.collect()
        assert (driver.held, driver.device) == (0, 1) and "torch" not in sys.modules
        assert driver.calls.count("GraphInstantiate") == driver.calls.count("GraphExecDestroy") > 0
        assert driver.calls.count("CtxPushCurrent") == driver.calls.count("CtxPopCurrent")
        print(results[-1].tolist())
    """
    assert_same(torch.tensor(json.loads(run_script(script, tmp_path))), model(ids).detach())


def test_hip_is_found_where_pytorch_would_find_it_without_importing_it(tmp_path, monkeypatch):
    monkeypatch.setattr(rocm_files, "_MAPS", tmp_path / "maps")
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.syspath_prepend(tmp_path)
    for package in ("torch", "_rocm_sdk_core", "rocm"):
        (tmp_path / package / "lib").mkdir(parents=True)
        (tmp_path / package / "__init__.py").write_text("raise SystemExit")
    for name in ("rocm/lib/libamdhip64.so", "_rocm_sdk_core/lib/libamdhip64.so.7", "torch/lib/libamdhip64.so"):
        (tmp_path / name).touch()
        assert rocm_files.find_hip() == str(tmp_path / name)
    (tmp_path / "maps").write_text("7f00-7f10 r-xp 00000000 08:01 7      /a folder/libamdhip64.so.6.0.60002\n")
    assert rocm_files.find_hip() == "/a folder/libamdhip64.so.6.0.60002"


@pytest.fixture
def least_vulkan(monkeypatch):
    """Run programs on a device that was opened with only the required limits, which wgpu then enforces."""
    import wgpu

    monkeypatch.setattr(wgpu.GPUAdapter, "limits", property(lambda adapter: adapter._limits | REQUIRED_LIMITS))
    device = vulkan.VulkanDevice()
    assert REQUIRED_LIMITS.items() <= device._device.limits.items()
    monkeypatch.setattr(vulkan, "the_device", lambda: device)


@pytest.mark.vulkan
@pytest.mark.parametrize(
    "name", ["products_float32", "many_operands", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_kernels_need_only_vulkans_required_limits(name, least_vulkan):
    exported, [(inputs, expected)] = traced(name)
    assert_same(stepwell.compile(exported, target="vulkan")(*inputs), expected)


@pytest.mark.vulkan
@pytest.mark.parametrize("queries", [1, 67])
def test_attention_needs_only_vulkans_required_limits(queries, least_vulkan):
    inputs, attend = (
        tuple(torch.randn(1, 2, length, 64) for length in (queries, 131, 131)),
        F.scaled_dot_product_attention,
    )
    assert_same(stepwell.compile(lambda q, k, v: attend(q, k, v), inputs, target="vulkan")(*inputs), attend(*inputs))


@pytest.mark.vulkan
def test_a_write_in_place_with_too_few_buffers(least_vulkan):
    def write(cache, rows, columns, new):
        cache[rows, columns] = new

    cache, *others = torch.randn(3, 2), torch.tensor([0, 2] * 9), torch.tensor([1, 0] * 9), torch.ones(18)
    program, expected = stepwell.compile(write, (cache.clone(), *others), target="vulkan"), cache.clone()
    program(cache, *others), write(expected, *others)
    assert_same(cache, expected)


@pytest.mark.vulkan
def test_an_arena_may_be_larger_than_a_binding(monkeypatch):
    def run(x):
        return sum(x.roll(shift).softmax(0).flip(0) * shift for shift in range(1, 6))

    x, limit = torch.randn(31), 256 + 128
    program = stepwell.compile(run, (x,), target="vulkan")
    monkeypatch.setitem(vulkan.the_device().limits, "max-storage-buffer-binding-size", limit)
    assert program.memory(x).arena > limit
    assert_same(program(x), run(x))
