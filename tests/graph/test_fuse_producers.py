"""A producer runs inside its consumer's kernel where the tensor between them is large, or where that is chosen."""

import pytest
import torch
from helpers import Function, assert_same, kernels
from torch import nn

import stepwell
from fuzz.variants import compiling_as, with_cores


def expanding(stride, size=3, channels=96):
    depthwise = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)
    return nn.Sequential(nn.Conv2d(8, channels, 1), nn.ReLU6(), depthwise, nn.SiLU())


@pytest.mark.parametrize(
    ("model", "shape", "family"),
    [
        (expanding(1), (1, 8, 41, 45), "fed-window"),
        (expanding(2, size=5, channels=50), (3, 8, 39, 37), "fed-window"),
        (nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.MaxPool2d(3, 2, 1)), (1, 3, 101, 99), "fed-window"),
        (nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), (1, 64, 50, 36), "winograd"),
    ],
)
@torch.no_grad()
def test_a_large_tensor_never_leaves_the_kernel(model, shape, family):
    x = torch.randn(shape).to(memory_format=torch.channels_last)
    with compiling_as("x86-64-v3"):  # whose cache is the same on every machine
        program = stepwell.compile(model, (x,), threads=1)
    assert [fields["family"] for name, fields in program.schedules.items() if name.startswith("pipeline")] == [family]
    assert_same(alone := program(x), model(x))
    with with_cores(19):
        for program.threads in (2, 19):
            assert torch.equal(program(x), alone)


@torch.no_grad()
def test_a_small_tensor_is_fused_only_by_choice():
    model, x = expanding(1), torch.randn(1, 8, 9, 7)
    assert "pipeline" not in kernels(stepwell.compile(model, (x,)))
    program = stepwell.compile(model, (x,), schedules={"graph": {"pipeline 9x7x96x3x3": 1}})
    assert "pipeline" in kernels(program) and program.schedules["graph"] == {"pipeline 9x7x96x3x3": 1}
    assert_same(program(x), model(x))
    assert stepwell.compile(model, (x,), schedules=program.schedules).schedules == program.schedules


@torch.no_grad()
def test_a_tensor_that_is_read_elsewhere_stays_in_memory():
    layers, x = expanding(1).requires_grad_(False), torch.randn(1, 8, 80, 80)
    model = Function(lambda x: (layers[2:](wide := layers[:2](x)), wide.sum(1)))
    program = stepwell.compile(model, (x,))
    assert "pipeline" not in kernels(program)
    assert_same(program(x), model(x))
