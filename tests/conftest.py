import os
import tempfile

import pytest
import torch


def pytest_configure():
    os.environ.setdefault("STEPWELL_CACHE_DIR", tempfile.mkdtemp(prefix="stepwell-tests-"))


@pytest.fixture(autouse=True)
def fresh_torch():
    torch.manual_seed(0)
    torch.compiler.reset()
