"""A fork while other threads hold our locks."""

import pytest
import torch
from helpers import run_script

import stepwell

START = """
    import os, signal, threading, time, warnings, numpy as np, stepwell
    def in_child(work):
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(not work())
        return os.wait()[1] == 0
    def repeat(work):
        def loop():
            while True:
                work()
        threading.Thread(target=loop, daemon=True).start()
        time.sleep(0.05)
"""


class Counters(torch.nn.Module):
    """Its two buffers are equal between calls. A call takes as many turns as it is told."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(1 << 18))
        self.register_buffer("second", torch.zeros(1 << 18))

    def forward(self, turns):
        self.first.add_(1)
        self.second.add_(1)
        return torch.while_loop(lambda n: n < turns, lambda n: (n + 1,), (torch.zeros((), dtype=torch.int64),))[0]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    stepwell.compile(Counters(), (torch.tensor(1),)).save(path := tmp_path_factory.mktemp("forks") / "m.stepwell")
    return f"{START}\n    program = stepwell.load(path := {str(path)!r}, threads=2)"


def test_a_child_gets_whole_state(start, tmp_path):
    script = """
    repeat(lambda: program(100))
    repeat(lambda: stepwell.load(path))
    def work():
        return program(5) == 5 and np.array_equal(*program.state().values()) and stepwell.load(path)(2) == 2
    print(all(in_child(work) for _ in range(10)), flush=True)
    os._exit(0)
    """
    assert run_script(start + script, tmp_path) == "True\n"


def test_a_call_that_never_ends_does_not_hold_up_the_fork(start, tmp_path):
    script = """
    repeat(lambda: program(2**62))
    with warnings.catch_warnings(record=True) as heard:
        print(in_child(lambda: program(5) == 5 and any("only some" in str(w.message) for w in heard)), flush=True)
    os._exit(0)
    """
    assert run_script(start + script, tmp_path) == "True\n"


def test_a_child_compiles_while_its_parent_is_compiling(tmp_path):
    script = """
    import torch
    from stepwell.driver import compilation
    from stepwell.ir.mlir.context import building
    fast, x, build = torch.compile(lambda x: x + 1, backend="stepwell"), torch.ones(3), compilation.build
    stuck = threading.Event()
    def slow_build(*arguments):
        compilation.build = build
        with building():
            stuck.set()
            time.sleep(600)
    compilation.build = slow_build
    repeat(lambda: fast(x))
    stuck.wait()
    print(in_child(lambda: fast(x)[0] == 2 and stepwell.compile(torch.neg, (x,))(x)[0] == -1), flush=True)
    os._exit(0)
    """
    assert run_script(START + script, tmp_path) == "True\n"


@pytest.mark.vulkan
def test_a_child_is_refused_its_parents_gpu(tmp_path):
    stepwell.compile(torch.neg, (torch.ones(3),), target="vulkan").save(path := tmp_path / "m.stepwell")
    script = f"""
    program, x = stepwell.load({str(path)!r}), np.ones(3, "f")
    def work():
        try:
            program(x)
        except stepwell.RunError as error:
            return "forked" in str(error)
    print(in_child(work), program(x)[0])
    """
    assert run_script(START + script, tmp_path) == "True -1.0\n"
