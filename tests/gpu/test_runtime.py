"""Calls, checks, control flow and saved programs on a device, and what happens with none."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gpu import emulation
from helpers import assert_same, run_script
from onnx_graph import Graph
from torch import nn

import stepwell
from conformance import opinfo, outcomes
from stepwell.errors import RunError
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.runtime.gpu.vulkan import the_device
from stepwell.targets import find_target

ONE = pytest.mark.emulated("cuda:sm_80")  # the runtime is the same for all


def network():
    return nn.Sequential(nn.Embedding(11, 9), nn.Linear(9, 70), nn.LayerNorm(70), nn.Linear(70, 5)).requires_grad_(
        False
    )


def mlir(folder, text):
    (folder / "model.mlir").write_text(text)
    return folder / "model.mlir"


def negation(folder, type="?xf32"):
    return mlir(
        folder,
        f"func.func @main(%x: tensor<{type}>) -> tensor<{type}> {{ %y = arith.negf %x : tensor<{type}>\n"
        f"return %y : tensor<{type}> }}",
    )


@ONE
def test_calls_checks_and_saved_programs(target, tmp_path):
    model, inputs = network(), [torch.randint(11, (7,)) for _ in range(8)]
    program = stepwell.compile(model, inputs[:1], target=target)
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(program, inputs)), list(map(model, inputs)))
    program.save(tmp_path / "model.stepwell")
    for other in (program, stepwell.load(tmp_path / "model.stepwell"), pickle.loads(pickle.dumps(program))):
        with pytest.raises(IndexError, match="out of range for size 11"):
            other(torch.full((7,), 2**40))
        assert_same(other(inputs[0]), model(inputs[0]))
    assert all(kernel.seconds > 0 for kernel in program.profile(inputs[0]).kernels)


def test_weights_are_uploaded_once_and_intermediates_stay(emulated):
    model, x, calls = network(), torch.arange(7), emulation.device().call.calls
    program = stepwell.compile(model, (x,), target="cuda")
    program(x), program(x), program(x), gc.collect(), calls.clear(), program(x)
    moves = [name for name in calls if name.startswith(("Mem", "Graph"))]
    assert moves == ["MemcpyHtoDAsync", "MemcpyDtoHAsync", "GraphLaunch", "MemcpyDtoHAsync"]  # one is the check's flag


@ONE
def test_control_flow_and_sizes_from_data(target):
    def model(x, n):
        _, y = torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y.flip(0) + i), (torch.tensor(0), x))
        y = torch.cond(n > 2, lambda y: y * 2, lambda y: y.cumsum(0), (y,))
        return y, y[y > 0] + y.sum()

    x = torch.randn(300)
    program = stepwell.compile(model, (x, torch.tensor(3)), target=target)
    for n in (0, 3, 2):
        expected = x
        for i in range(n):
            expected = expected.flip(0) + i
        expected = expected * 2 if n > 2 else expected.cumsum(0)
        assert_same(program(x, torch.tensor(n)), (expected, expected[expected > 0] + expected.sum()))


def gathering(folder, index, source, result, then=""):
    """`result[d0, d1] = source[d0, index]`."""
    return mlir(
        folder,
        f"""func.func @main(%x: tensor<{source}xf32>) -> tensor<{"9x9" if then else result}xf32> {{
          %empty = tensor.empty() : tensor<{result}xf32>
          %a = linalg.generic {{iterator_types = ["parallel", "parallel"],
            indexing_maps = [affine_map<(d0, d1) -> (d0, {index})>, affine_map<(d0, d1) -> (d0, d1)>]}}
            ins(%x : tensor<{source}xf32>) outs(%empty : tensor<{result}xf32>) {{
            ^bb0(%in: f32, %out: f32): linalg.yield %in : f32 }} -> tensor<{result}xf32>
          {then or f"return %a : tensor<{result}xf32>"} }}""",
    )


@ONE
def test_indices_that_wrap_around_or_outgrow_32_bits(target, tmp_path):
    product = """%zeros = arith.constant dense<0.0> : tensor<9x9xf32>
      %p = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
        affine_map<(m, n, k) -> (m, n)>] ins(%a, %a : tensor<9x67xf32>, tensor<9x67xf32>)
        outs(%zeros : tensor<9x9xf32>) -> tensor<9x9xf32>
      return %p : tensor<9x9xf32>"""
    x, long = torch.randn(9, 16), torch.randn(1, 100_000)
    a = x[:, torch.arange(67) % 16]
    assert_same(stepwell.compile(gathering(tmp_path, "d1 mod 16", "9x16", "9x67", product), target=target)(x), a @ a.T)
    program = stepwell.compile(gathering(tmp_path, "d1 * 100000 floordiv 70001", "1x100000", "1x70001"), target=target)
    assert_same(program(long), long[:, torch.arange(70001) * 100000 // 70001])


def test_a_finalizer_does_not_wait_for_the_device():
    device = emulation.device()
    with ThreadPoolExecutor(1) as pool, device.entered():
        blocks = [device.allocate(8)]
        pool.submit(blocks.clear).result(timeout=10)
        device.call.calls.clear()
    assert "MemFree" in device.call.calls


@pytest.mark.vulkan
def test_triton_can_be_imported_after_vulkan(tmp_path):
    run_script("from stepwell.runtime.gpu.vulkan import the_device\nthe_device()\nimport triton", tmp_path)


@pytest.mark.vulkan
@pytest.mark.parametrize("name", ["cummin", "index_add", "nn.functional.conv_transpose2d", "remainder"])
def test_a_sample_of_opinfo(name):
    assert opinfo.run(name, "float32", count=2, opt_level=2, target="vulkan") == (outcomes.PASS, "")


@pytest.mark.vulkan
def test_a_vulkan_devices_limits(monkeypatch, tmp_path):
    program, x = stepwell.compile(negation(tmp_path), target="vulkan"), np.arange(1000, dtype=np.float32)
    monkeypatch.setitem(the_device().limits, "max-compute-workgroups-per-dimension", 3)
    assert np.array_equal(program(x), -x)
    for limit in ("max-storage-buffer-binding-size", "max-buffer-size"):
        monkeypatch.setitem(the_device().limits, limit, 4000)
        with pytest.raises(RunError, match=limit):
            program(np.ones(1 << 22 + (limit == "max-buffer-size"), np.float32))
    monkeypatch.setattr(the_device(), "features", [])
    with pytest.raises(RunError, match=r"computes in f64, which the device .* lacks"):
        stepwell.compile(negation(tmp_path, "3xf64"), target="vulkan")(np.ones(3))


@pytest.mark.vulkan
def test_a_long_loop_is_right_or_an_error():
    x = torch.arange(600_000.0)
    program = stepwell.compile(torch.argmax, (x,), target="vulkan", opt_level=0)
    if "llvmpipe" in the_device().name:
        with pytest.raises(RunError, match="cut short"):
            program(x)
    else:
        assert program(x) == len(x) - 1


@pytest.mark.vulkan
def test_a_loop_that_is_cut_short_leaves_an_array_that_is_updated_in_place_alone(monkeypatch):
    def write_row(cache, new):
        cache[3] = new

    def run_and_report_a_cut(*arguments):
        run(*arguments)
        device._device.queue.write_buffer(device.status, 0, b"\1\0\0\0")  # as a kernel does

    cache, new, device, run = torch.zeros(301, 7), torch.ones(7), the_device(), the_device().run
    program = stepwell.compile(write_row, (cache.clone(), new), target="vulkan")
    assert program._artifact.main.overwrites == ((0, 0),)
    with monkeypatch.context() as patches:
        patches.setattr(device, "run", run_and_report_a_cut)
        for _ in range(3):  # the last is a replay
            with pytest.raises(RunError, match="cut short"):
                program(cache, new)
            assert not cache.any()
    program(cache, new)
    assert cache.sum(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("name", ["cuda:sm_90", "rocm:gfx90a"])
def test_with_no_device_a_program_is_saved_and_does_not_run(name, tmp_path, monkeypatch):
    def absent():
        raise RunError("there is no GPU here")

    monkeypatch.setattr(f"stepwell.runtime.gpu.{name[:4]}._driver", absent)
    program = stepwell.compile(negation(tmp_path), target=name)
    program.save(tmp_path / "model.stepwell")
    for run in (lambda: program(np.ones(3, np.float32)), lambda: stepwell.load(tmp_path / "model.stepwell")):
        with pytest.raises(RunError, match=f"needs a GPU with {name[5:]}, but there is no GPU"):
            run()
    assert find_target(name[:4]).name in ("cuda:sm_80", "rocm:gfx90a")


def test_indices_are_wide_where_they_must_be_or_else_checked(tmp_path):
    assert "mul.lo.s64" not in str(stepwell.lower(negation(tmp_path, "4096xf32"), target="cuda:sm_80", to="asm"))
    assert r"reach\22: null" in str(stepwell.lower(negation(tmp_path, "3000000000xf32"), target="cuda:sm_80", to="gpu"))
    with pytest.raises(RunError, match="32 bits"):
        Kernel("k", 1, 1, 0, 1, [], 0, reach=[["size", 0]]).measure([2**31])


@pytest.mark.parametrize("name", ["cuda:sm_70", "rocm:gfx1100", "vulkan:metal"])
def test_an_unknown_variant(name):
    with pytest.raises(stepwell.InputError, match=f"unknown target '{name}'"):
        find_target(name)


def test_random_operators_draw_anew_in_each_call(target):
    g = Graph()
    x = g.input("x", "float32", 3000)
    program = g.compile(g.Add(x, g.RandomUniformLike(x)), target=target)
    draws = np.array([program(np.ones(3000, np.float32)) for _ in range(3)])
    assert len(np.unique(draws, axis=0)) == 3
    np.testing.assert_allclose(draws.mean(1), 1.5, atol=0.04)
