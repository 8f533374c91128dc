import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import check, install_targets

import stepwell
from stepwell.driver.workers import pool


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Install the plug-in, for workers that start from now on."""
    entry_points = "[stepwell.targets]\nfaulty = faulty_target:FaultyTarget\n"
    install_targets(Path(__file__).with_name("faulty_target.py"), entry_points, tmp_path, monkeypatch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    while pool._idle:
        pool._idle.pop().stop()
    return lambda fault: stepwell.compile(torch.nn.ReLU(), (torch.randn(3),), target=f"faulty:{fault}")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "crashed at stage `vector`, in pass `faulty`: Segmentation fault"),
        ("hang", "hung at stage `vector`"),
        ("raise", "(?s)failed at stage `vector`.*ZeroDivisionError"),
        ("idle", "`linalg.yield` is not legal at stage `vector`"),
    ],
)
def test_fault_is_an_error_and_the_caller_goes_on(faulty, fault, message, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(stepwell.CompileError, match=message):
        patch.setenv("STEPWELL_STAGE_TIMEOUT", "3" if fault == "hang" else "120")
        faulty(fault)
    check(torch.nn.ReLU(), torch.randn(3), levels=[2])


def test_reproducer_replays_the_failure(faulty):
    with pytest.raises(stepwell.CompileError) as raised:
        faulty("raise")
    command = shlex.split(str(raised.value).rpartition("Reproduce it with: ")[2])
    assert "ZeroDivisionError" in subprocess.run(command, capture_output=True, text=True).stderr


def test_worker_that_died_while_idle_is_replaced():
    check(torch.nn.ReLU(), torch.randn(3), levels=[2])
    for worker in pool._idle:
        worker._process.kill()
        worker._process.wait()
    check(torch.nn.ReLU(), torch.randn(3), levels=[2])
