"""Ctrl-C during a loop that would never end."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, strict
from system_tools import require_vulkan

import stepwell
from stepwell.runtime.gpu import recorder

FOR_EVER = torch.tensor(2**62)


def spin(x, turns):
    step = lambda count, y: (count + 1, (y @ y).tanh())  # noqa: E731
    return torch.while_loop(lambda count, y: count < turns, step, (torch.zeros((), dtype=torch.int64), x))[1]


@pytest.fixture(autouse=True)
def usual_handler():
    """A test that runs in the background of a shell starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def press_ctrl_c(delay=0.05):
    threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()


@pytest.mark.parametrize(
    ("target", "size"), [("cpu", 1), ("cpu", 200), ("torch.compile", 200), ("npu", 1), ("npu", 64), ("vulkan", 8)]
)
def test_the_call_ends_and_the_program_goes_on(target, size):
    if target == "vulkan":
        require_vulkan()
    inputs = torch.eye(size), torch.tensor(3)
    program = strict(spin) if target == "torch.compile" else stepwell.compile(spin, inputs, target=target)
    expected = program(*inputs)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c()
            program(inputs[0], FOR_EVER)
        assert_same(program(*inputs), expected)


def test_a_handler_that_returns_lets_the_loop_go_on():
    x, heard = torch.eye(1), []
    program = stepwell.compile(spin, (x, FOR_EVER))

    def impatient(number, frame):
        heard.append(program(x, torch.tensor(1)))
        if len(heard) == 2:
            raise TimeoutError("enough")
        press_ctrl_c()

    signal.signal(signal.SIGINT, impatient)
    with pytest.raises(TimeoutError, match="enough"):
        press_ctrl_c()
        program(x, FOR_EVER)
    assert_same(heard, [x.tanh()] * 2)


def test_another_threads_loop_is_not_disturbed():
    x, turns = torch.eye(1), torch.tensor(3_000_000)
    program = stepwell.compile(spin, (x, turns))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(program, x, turns)
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c(0.01)
            program(x, FOR_EVER)
        assert_same(result.result(), program(x, turns))


@pytest.mark.vulkan
def test_ctrl_c_on_entry_to_a_callback_is_not_lost(monkeypatch):
    class Interrupted(dict):
        def __getitem__(self, frame):
            signal.raise_signal(signal.SIGINT)
            return super().__getitem__(frame)

    program = stepwell.compile(torch.neg, (x := torch.ones(3),), target="vulkan")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recorder, "_running", Interrupted())
        program(x)
    assert_same(program(x), -x)
