"""A loaded program, in a process with no framework, under what deployments do to it."""

import numpy as np
import pytest
import torch
from helpers import run_script
from torch import nn

import stepwell

START = """
    import os, numpy as np, stepwell
    from concurrent.futures import ThreadPoolExecutor
    path, x, expected = {path!r}, np.load({path!r} + ".x.npy"), np.load({path!r} + ".y.npy")
    def right(program, rows=301):
        return np.allclose(program(x[:rows]), expected[:rows], atol=1e-5)
"""
FAULTS = {
    "eight threads": """
        program = stepwell.load(path, threads=2)
        with ThreadPoolExecutor(8) as pool:
            print(all(pool.map(lambda n: right(program, 1 + 37 * n % 300), range(400))))
    """,
    "a fork after a call": """
        program = stepwell.load(path, threads=3)
        assert right(program)
        if os.fork() == 0:
            os._exit(not (right(program) and right(stepwell.load(path, threads=2))))
        print(os.wait()[1] == 0 and right(program))
    """,
    "one core": """
        os.environ.pop("OMP_NUM_THREADS", None)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        crowded = stepwell.load(path, threads=8)
        print(stepwell.load(path).threads == 1 and all(right(crowded) for _ in range(100)))
    """,
    "every count of threads": """
        program, before = stepwell.load(path), len(os.listdir("/proc/self/task"))
        stepwell.runtime.cpu.team._cpus = 32
        for program.threads in range(1, 33):
            assert right(program)
        print(len(os.listdir("/proc/self/task")) - before == 31)
    """,
    "more threads than cores": """
        program, before = stepwell.load(path, threads=len(os.sched_getaffinity(0)) + 9), os.listdir("/proc/self/task")
        print(right(program) and len(os.listdir("/proc/self/task")) - len(before) == program.threads - 10)
    """,
    "awkward inputs": """
        program, mapped = stepwell.load(path), np.load(path + ".x.npy", mmap_mode="r")
        unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
        strided = np.repeat(x, 2, 1)[:, ::2], np.asfortranarray(x), x[::-1].copy()[::-1]
        same = [np.array_equal(program(other), program(x)) for other in (mapped, unaligned, *strided, x.astype(">f4"))]
        print(all(same) and np.allclose(program(np.broadcast_to(x[0], (9, 64))), expected[0], atol=1e-5))
    """,
    "the file is replaced while it is in use": """
        program = stepwell.load(path)
        program.save(path)
        print(right(program) and right(stepwell.load(path)))
    """,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model, x = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)), torch.randn(301, 64)
    path = str(tmp_path_factory.mktemp("faults") / "m.stepwell")
    stepwell.compile(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)).save(path)
    np.save(f"{path}.x.npy", x), np.save(f"{path}.y.npy", model(x).detach())
    return path


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_lost(path, tmp_path, fault):
    script = START.format(path=path) + FAULTS[fault].replace("\n    ", "\n")
    assert run_script(script, tmp_path) == "True\n"
