"""What a program holds on a device and moves to it: updates in place, replays, a growing arena, and weights."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gpu import emulation
from helpers import assert_same
from torch import nn
from torch.export import Dim

import stepwell
from stepwell.errors import RunError
from stepwell.runtime.gpu import in_place, replays
from stepwell.runtime.gpu.driver import DriverDevice
from stepwell.runtime.gpu.workspace import Workspace
from stepwell.runtime.program import caller_of

ONE = pytest.mark.emulated("cuda:sm_80")
WAITS = {"CtxSynchronize", "StreamSynchronize", "MemFree"}


@pytest.fixture
def driver(emulated, monkeypatch):
    """The driver of a device that no other test has used."""
    device = DriverDevice(emulation.EmulatedDriver(), 0)
    monkeypatch.setattr(emulation, "device", lambda: device)
    return device.call


def write_rows(cache, rows, new):
    cache[rows] = new
    return cache.sum(0)


def rows_to_write():
    return torch.randn(301, 7), torch.tensor([5, 300]), torch.randn(2, 7)


def run_in_place(program, symbols, tensors):
    """Call a program on tensors as if they were the device's, which under emulation they can be."""
    caller = caller_of(program)
    code = caller.executable.keeping([True] * len(tensors))
    code.run(code.sizes(symbols), [tensor.data_ptr() for tensor in tensors], None, caller.weights, 1)


@ONE
def test_an_array_on_the_host_is_updated_unless_the_call_fails(target):
    cache, rows, new = rows_to_write()
    program, expected = stepwell.compile(write_rows, (cache.clone(), rows, new), target=target), cache.clone()
    assert program._artifact.main.overwrites == ((1, 0),)
    for turn in range(5):  # the later ones are replays
        assert_same(program(cache, rows - turn, new + turn), write_rows(expected, rows - turn, new + turn))
        with pytest.raises(IndexError):
            program(cache, torch.tensor([0, 301]), new)
        assert torch.equal(cache, expected)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_a_tensor_on_the_device_is_updated_unless_the_call_fails(driver, offset):
    expected, rows, new = rows_to_write()
    program = stepwell.compile(write_rows, (expected.clone(), rows, new), target="cuda")
    cache, total = torch.empty(301 * 7 + offset)[offset:].view(301, 7).copy_(expected), torch.empty(7)
    for turn in range(5):
        driver.moved.clear()
        rows.copy_(torch.tensor([turn, 300 - turn]))
        run_in_place(program, (), [cache, rows, new.add_(1), total, cache])
        assert_same(total, write_rows(expected, rows, new))
        assert +driver.moved == {"out": 1} | ({"within": 2 * cache.nbytes} if offset else {})  # one flag comes out
        rows.copy_(torch.tensor([9, 301]))
        with pytest.raises(IndexError):
            run_in_place(program, (), [cache, rows, new, total, cache])
        assert torch.equal(cache, expected)
    other = torch.empty(301, 7)  # an output may also have its own place
    run_in_place(program, (), [cache, rows.copy_(torch.tensor([8, 9])), new, total, other])
    assert torch.equal(cache, expected) and torch.equal(other, expected.index_put((rows,), new))


def open_network():
    model = nn.Sequential(nn.Linear(65, 67), nn.LayerNorm(67), nn.Linear(67, 65), nn.Softmax(1)).requires_grad_(False)
    return model, stepwell.compile(model, (torch.ones(3, 65),), dynamic_shapes=({0: Dim.DYNAMIC},), target="cuda")


def test_only_calls_that_come_again_are_recorded_and_none_waits(driver, monkeypatch):
    (model, program), x, y = open_network(), torch.randn(12, 65), torch.empty(12, 65)
    assert sum(launch.kernel.startswith(("contraction", "reduction")) for launch in program._artifact.main.launches) > 2
    monkeypatch.setattr(replays, "KEPT_REPLAYS", 2)
    run_in_place(program, (12,), [x, y]), gc.collect(), driver.calls.clear()
    for rows in range(1, 12):
        run_in_place(program, (rows,), [x, y])
    assert set(driver.calls) == {"LaunchKernel"}
    for rows in (1, 2, 3):  # a product has a version for one row, which the host chooses by itself
        for _ in range(3):
            assert not WAITS & set(driver.calls)
            driver.calls.clear()
            run_in_place(program, (rows,), [x.normal_(), y])
            assert_same(y[:rows], model(x[:rows]))
        assert driver.calls == ["GraphLaunch"]
    program(x)  # which waits for its result
    assert driver.calls.count("GraphExecDestroy") == 1


@pytest.mark.parametrize("failing", ["LaunchKernel", "StreamEndCapture", "GraphInstantiate"])
def test_a_call_whose_graph_cannot_be_recorded_is_launched_without_one(driver, failing, monkeypatch):
    """A capture fails if another thread waits for the whole device meanwhile."""
    (model, program), x, working = open_network(), torch.randn(12, 65), getattr(driver, failing)

    def fail_once(*arguments):
        monkeypatch.setattr(driver, failing, working)
        working(*arguments)
        raise RunError("CUDA_ERROR_STREAM_CAPTURE_INVALIDATED")

    program(x), program(x), monkeypatch.setattr(driver, failing, fail_once)
    with pytest.warns(RuntimeWarning, match="CAPTURE_INVALIDATED"):
        assert_same(program(x.normal_()), model(x))
    assert_same(program(x.normal_()), model(x))


@pytest.mark.parametrize("has_pools", [True, False])
def test_a_block_grows_by_large_steps_without_waiting(driver, has_pools):
    device = emulation.device()
    device.has_pools, data = has_pools, np.arange(100, dtype=np.uint8)
    with device.entered():
        queue = device.queue(None)
        workspace = Workspace(queue)
        queue.upload(workspace.address("arena", 100), data.ctypes.data, 100)
        driver.calls.clear()
        addresses = [workspace.address("arena", size, kept=100) for size in range(1000, 1_000_000, 1000)]
        assert driver.calls.count("MemAllocAsync" if has_pools else "MemAlloc") <= 8
        assert not WAITS & set(driver.calls)
        data.fill(0)
        queue.download(data.ctypes.data, addresses[-1], 100)
    assert data.tolist() == list(range(100)) and driver.held < 1_500_000


def test_a_block_grows_just_enough_where_memory_is_short(driver, monkeypatch):
    def allocate(size, allocate=driver.MemAlloc):
        if driver.held + size > 1_200_000:
            raise RunError("out of memory")
        return allocate(size)

    monkeypatch.setattr(driver, "MemAlloc", allocate)
    device = emulation.device()
    device.has_pools = False
    with device.entered():
        workspace = Workspace(device.queue(None))
        workspace.address("arena", 1_000_000), workspace.address("arena", 1_100_000)
        assert driver.held == 1_100_000
        with pytest.raises(RunError, match="out of memory"):
            workspace.address("arena", 1_300_000)
        workspace.address("arena", 1_000)


@pytest.mark.parametrize("has_pools", [True, False])
def test_preparing_holds_one_source_at_a_time_and_counting_moves_nothing(driver, has_pools):
    emulation.device().has_pools = has_pools
    model, x = nn.Sequential(*(nn.Linear(65, 65) for _ in range(9))).requires_grad_(False), torch.randn(9, 65)
    program = stepwell.compile(model, (x,), target="cuda")
    assert len(program._artifact.prepare.launches) == 9
    assert driver.moved["in"] == sum(weight.nbytes for weight in model.parameters())
    gc.collect(), driver.moved.clear()
    assert driver.peak - driver.held <= model[0].weight.nbytes + 2 * 16  # it and an empty arena, rounded up
    counted = program.memory(x).weights
    assert not driver.moved and 0 <= driver.held - counted < 16 * 18
    assert counted == sum(map(len, program.parts().weights))
    assert_same(program(x), model(x))


class MadeFromWeights(nn.Module):
    """Its `prepare` reads a source twice, two in one launch, one that `main` keeps, and an index that it checks."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.kept = (nn.Parameter(torch.randn(9, 11), requires_grad=False) for _ in range(3))
        self.order = nn.Buffer(torch.randperm(9))

    def forward(self, x):
        first, second = (self.a @ self.kept.T).tanh(), (self.b.cumsum(0) + self.a)[self.order]
        return first @ (x * self.kept) + second


@ONE
def test_sources_are_there_for_each_launch_that_reads_them(target):
    model, x = MadeFromWeights(), torch.randn(9, 11)
    program = stepwell.compile(model, (x,), target=target)
    assert len(program._artifact.prepare.launches) > 1
    assert_same(program(x), model(x))


def test_only_a_frameworks_tensors_are_used_on_its_stream(driver, monkeypatch):
    (model, program), x, y, streams = open_network(), torch.randn(3, 65), torch.empty(3, 65), []
    caller, launch = caller_of(program), driver.LaunchKernel
    monkeypatch.setattr(type(caller.executable), "stream", lambda self: 7)
    monkeypatch.setattr(driver, "LaunchKernel", lambda *given: streams.append(given[8]) or launch(*given))
    for code, stream in ((caller.executable.taking([True, True]), 7), (caller.executable.keeping([True, True]), 0)):
        streams.clear()
        code.run(code.sizes((3,)), [x.data_ptr(), y.zero_().data_ptr()], None, caller.weights, 1)
        assert set(streams) == {stream}
        assert_same(y, model(x))


class OnGpu(torch.Tensor):
    """A tensor that a program takes for one on its GPU. The emulated device's memory is the host's."""

    is_cuda = True


@pytest.mark.parametrize("on_gpu", [(0, 1, 2), (0,), (1, 2)], ids=str)
def test_a_program_copies_only_the_tensors_that_are_not_on_its_gpu(driver, on_gpu, monkeypatch):
    expected, rows, new = rows_to_write()
    program = stepwell.compile(write_rows, (expected.clone(), rows, new), target="cuda")
    monkeypatch.setattr(in_place._OnDevice, "__init__", lambda self, ordinal: setattr(self, "device", new.device))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda ordinal: SimpleNamespace(cuda_stream=7))
    given = [x.as_subclass(OnGpu) if n in on_gpu else x for n, x in enumerate((expected.clone(), rows, new))]
    for _ in range(4):
        driver.moved.clear(), new.normal_()
        assert_same(program(*given), write_rows(expected, rows, new))
        assert torch.equal(given[0], expected)
        assert driver.moved["in"] == sum(x.nbytes for x in given if not x.is_cuda)
        assert driver.moved["out"] == 1 + (0 if 0 in on_gpu else expected.nbytes + expected[0].nbytes)
    assert program.profile(*given).kernels and torch.equal(given[0], expected)
