import gc
import os
import tempfile

import pytest

# Test processes share the cores, and PyTorch's idle threads would spin on them. It reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# The thread that writes Mesa's cache of shaders reads the environment, and can crash if pytest changes that meanwhile.
os.environ.setdefault("MESA_SHADER_CACHE_DISABLE", "true")
import torch
from system_tools import require_vulkan


def pytest_configure():
    gc.set_threshold(100_000)  # with four frameworks loaded, a full collection takes a second
    os.environ.setdefault("STEPWELL_CACHE_DIR", tempfile.mkdtemp(prefix="stepwell-tests-"))


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()


def pytest_runtest_setup(item):
    if item.get_closest_marker("vulkan"):
        require_vulkan()
