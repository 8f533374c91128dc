"""What PyTorch hands over on CUDA, with no GPU.

The fake one of `conformance/fake_cuda/` must be there before PyTorch loads, so each test runs pytest in a new process.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from system_tools import lacking, require_compiler

from conformance.fake_cuda import device

HERE = Path(__file__).parent
# The first two are also for real GPUs, with `-m hardware`.
FILES = "test_in_place.py", "test_traced_on_gpu.py", "whole_models.py"


def run_tests(*options, capability=80):
    if reason := device.missing():
        lacking(reason)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "gpu.fake_cuda_plugin", *options]
    path = os.pathsep.join([str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    with device.in_new_processes(capability, require_compiler()):
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(
            [*command, *(HERE / name for name in FILES)], cwd=HERE.parents[1], env=environment, capture_output=True
        )
    output = (done.stdout + done.stderr).decode()
    assert done.returncode == 0 and "skipped" not in output, output


def test_a_sample():
    run_tests("-m", "not slow and not models")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_all(capability):
    run_tests("-m", "not models", capability=capability)


@pytest.mark.models
def test_the_benchmark_models():
    run_tests("-m", "models")
