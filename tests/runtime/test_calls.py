import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import assert_same, run_script
from torch import nn

import stepwell
from fuzz.variants import with_cores


@pytest.fixture(autouse=True)
def many_cores():
    with with_cores(64):
        yield


@pytest.fixture(scope="module")
def compiled():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 64)).requires_grad_(False)
    return model, stepwell.compile(
        model, (torch.randn(9, 64),), dynamic_shapes=({0: torch.export.Dim("n")},), threads=2
    )


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("threads", [2, 3, 7, 9, 21])
def test_any_team_gives_the_same_bits(compiled, threads, openmp, monkeypatch):
    (_, program), x = compiled, torch.randn(301, 64)
    monkeypatch.setattr(program, "threads", 1)
    expected = program(x)
    program.threads = threads
    usual = torch.get_num_threads()
    torch.set_num_threads(threads if openmp else 1)  # its pool serves a call of just as many threads
    try:
        assert all(torch.equal(program(x), expected) for _ in range(100))
    finally:
        torch.set_num_threads(usual)


def test_threads_move_between_teams_of_different_sizes(compiled, monkeypatch):
    (_, program), x = compiled, torch.randn(301, 64)
    monkeypatch.setattr(program, "threads", 1)
    expected = program(x)
    for threads in torch.randint(1, 9, [500]).tolist():
        program.threads = threads
        assert torch.equal(program(x), expected)


@pytest.mark.parametrize(("ours", "pytorchs"), [(2, 4), (4, 2), (3, 3)])
def test_no_thread_is_restarted_between_pytorchs_operators(compiled, ours, pytorchs, monkeypatch):
    (_, program), x, large, usual = compiled, torch.randn(301, 64), torch.ones(1 << 20), torch.get_num_threads()
    monkeypatch.setattr(program, "threads", ours)
    torch.set_num_threads(pytorchs)
    try:
        seen = []
        for _ in range(10):
            for step in (lambda: program(x), large.neg):
                step()
                seen.append(set(os.listdir("/proc/self/task")))
    finally:
        torch.set_num_threads(usual)
    assert set().union(*seen[2:]) <= seen[0] | seen[1]


def test_concurrent_calls(compiled):
    model, program = compiled
    inputs = [torch.randn(50 + 7 * (number % 9), 64) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(program, inputs)), [model(x) for x in inputs])


def test_ten_thousand_calls_grow_nothing(compiled):
    def held():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]), sys.getallocatedblocks()

    program, x = compiled[1], torch.randn(40, 64)
    for _ in range(200):
        program(x)
    pages, blocks = held()
    for _ in range(10_000):
        program(x)
    assert held()[0] - pages < 64
    assert held()[1] - blocks < 200


def test_profile_covers_every_launch(compiled):
    profile = compiled[1].profile(torch.randn(100, 64))
    assert sorted(kernel.launch.kernel.partition("_")[0] for kernel in profile.kernels) == [
        "contraction",
        "contraction",
        "rows",
    ]
    assert all(kernel.seconds > 1e-7 for kernel in profile.kernels)
    assert "?x256x64" in str(profile)


def test_calling_and_compiling_after_a_fork(tmp_path):
    script = """
        import os, numpy as np, torch, stepwell
        model, x = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(256, 256)
        program, expected = stepwell.compile(model, (x,), threads=2), model(x).numpy()
        program(x)
        if os.fork() == 0:
            torch.set_num_threads(1)  # PyTorch's own operators would deadlock here
            again = stepwell.compile(model, (x,), threads=2)
            os._exit(not all(np.allclose(p(x.numpy()), expected, atol=1e-4) for p in (program, again)))
        print(os.wait()[1], np.allclose(stepwell.compile(model, (x,))(x.numpy()), expected, atol=1e-4))
    """
    assert run_script(script, tmp_path) == "0 True\n"


def test_a_nested_input_by_the_names_of_its_tensors():
    def function(x, state):
        return x + state["layers"][0]["keys"] - state["layers"][1]["keys"] * state["scale"]

    x, a, b = torch.randn(3, 4)
    state = {"layers": [{"keys": a}, {"keys": b}], "scale": 2}
    program = stepwell.compile(function, (x, state))
    flat = {"state.layers.0.keys": a, "state.layers.1.keys": b}
    assert [spec.name for spec in program.signature.inputs] == ["x", *flat]
    assert_same(program(x, **flat), function(x, state))
    with pytest.raises(stepwell.InputError, match=r"'state\.layers\.1\.keys' is missing"):
        program(x, **{"state.layers.0.keys": a})
    with pytest.raises(stepwell.InputError, match=r"'state\.layers\.0\.keys' is given twice"):
        program(x, state, **flat)
    with pytest.raises(stepwell.InputError, match=r"unknown input 'state\.layers'"):
        program(x, **{"state.layers": state["layers"]})
