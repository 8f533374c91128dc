import os
import pwd
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, run_script
from torch import nn

from stepwell import InputError, Program
from stepwell.driver import cache
from stepwell.driver.compilation import Progress, compile_model
from stepwell.driver.workers.lowering import Settings
from stepwell.frontends.sources import import_model
from stepwell.options import Options

X = torch.randn(7, 33)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def network(first=nn.ReLU):
    layers = nn.Linear(33, 40), first(), nn.Linear(40, 50), nn.Softmax(-1)
    return nn.Sequential(*layers).requires_grad_(False)


def compiled(model, target="cpu", opt_level=2):
    """Check the result, and say what was compiled."""
    progress = Progress()
    parts = compile_model(import_model(model, (X,), Options()), Settings(target, opt_level), progress)
    if target == "cpu":
        assert_same(Program(parts, 1)(X), model(X))
    return progress


def test_the_keys_cover_the_source_of_every_part_of_the_compiler():
    folders = {path.parent.name for path in cache.source_files()}
    assert {"stepwell", "driver", "ops", "graph", "emit", "cpu", "codegen"} <= folders


def test_only_what_changed_is_compiled(monkeypatch):
    cold = compiled(network())
    assert not cold.is_cached and cold.parts_compiled == cold.parts > 4
    assert compiled(network()).is_cached  # with other weights
    assert compiled(network(nn.SiLU)).parts_compiled == 2  # that layer, and the host function
    assert compiled(network(), opt_level=0).parts_cached == 0
    assert compiled(network(), "cpu:aarch64").parts_cached == 0
    monkeypatch.setattr(cache, "_compiler", lambda: "another version")
    assert compiled(network()).parts_cached == 0


def test_a_second_process_finds_the_program(tmp_path):
    script = """
        import torch, stepwell.driver.compilation
        run_jobs, jobs = stepwell.driver.compilation.run_jobs, []
        stepwell.driver.compilation.run_jobs = lambda *args: jobs.append(args) or run_jobs(*args)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
        stepwell.compile(model, (torch.randn(5, 3, 8),), dynamic_shapes=({0: torch.export.Dim("n")},))
        print(len(jobs))
    """
    assert [run_script(script, tmp_path, PYTHONHASHSEED=seed) for seed in "12"] == ["2\n", "0\n"]


def test_a_damaged_entry_costs_a_recompile():
    compiled(network())
    paths = [path for path, _ in cache.entries()]
    contents = [path.read_bytes() for path in paths]
    for number, (path, data) in enumerate(zip(paths, contents)):
        path.write_bytes([data[:-20] + b"?" + data[-19:], data[:30], b"", contents[number - 1]][number % 4])
    again = compiled(network())
    assert again.parts_compiled == again.parts > 0
    assert compiled(network()).is_cached


def test_an_unwritable_folder_costs_a_recompile(folder):
    folder.touch()
    assert not compiled(network()).is_cached


def test_a_user_with_no_home(tmp_path, monkeypatch):
    for name in ("STEPWELL_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: {}[uid])
    monkeypatch.chdir(tmp_path)
    assert not compiled(network()).is_cached
    assert os.listdir(tmp_path) == []


def test_the_least_recently_used_go_past_the_limit(monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_MB", "0.02")
    kernels = cache.Cache("kernel", "")
    for number in range(60):
        kernels.put(bytes([number]), {}, [bytes(1000)])
        for path, status in cache.entries():  # the clock may not tick between two writes
            os.utime(path, (status.st_atime, status.st_mtime - 1))
        assert kernels.get(bytes([0]))
        assert sum(status.st_size for _, status in cache.entries()) <= 20_000
    assert kernels.get(bytes([59])) and not kernels.get(bytes([1]))
    monkeypatch.setenv("STEPWELL_CACHE_MB", "0")
    assert not kernels.get(bytes([59]))
    monkeypatch.setenv("STEPWELL_CACHE_MB", "much")
    with pytest.raises(InputError, match="STEPWELL_CACHE_MB must be a number"):
        kernels.get(b"")


def test_processes_that_race_and_are_killed(tmp_path):
    script = """
        import os, signal, time
        from stepwell.driver import cache
        kernels, children = cache.Cache("kernel", ""), []
        kernels.get(b"")
        for _ in range(3):
            children.append(os.fork())
            while not children[-1]:
                for number in range(20):
                    kernels.put(bytes([number]), {}, [bytes([number]) * 50_000])
        hits = 0
        while hits < 300:
            for number in range(20):
                if entry := kernels.get(bytes([number])):
                    assert entry[1][0].tobytes() == bytes([number]) * 50_000
                    hits += 1
        for child in children:
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
    """
    run_script(script, tmp_path, STEPWELL_CACHE_MB="0.5")
    models = [network(), network(), network(nn.SiLU)]
    imported = [import_model(model, (X,), Options()) for model in models]
    with ThreadPoolExecutor(3) as pool:
        programs = list(pool.map(lambda model: Program(compile_model(model, Settings("cpu", 2)), 1), imported))
    assert_same([program(X) for program in programs], [model(X) for model in models])
