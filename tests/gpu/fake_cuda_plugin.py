"""A plug-in for pytest, with which the tests of PyTorch's GPU tensors run on the fake GPU, under emulation."""

import pytest

from conformance.fake_cuda import device


@pytest.fixture(autouse=True)
def fake_cuda(request, monkeypatch):
    device.install()
    monkeypatch.setattr("torch.cuda._sleep", lambda cycles: None)
    if request.node.get_closest_marker("hardware"):
        request.getfixturevalue("emulated")
