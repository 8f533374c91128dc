import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, kernels, strict
from onnx_graph import Graph
from torch import nn
from torch.export import Dim

import stepwell
from fuzz.variants import compiling_as


@pytest.fixture(autouse=True)
def with_the_vectors_of_avx2():
    """Where the method pays depends on the width of a vector."""
    with compiling_as("x86-64-v3"):
        yield


class Residual(nn.Module):
    def __init__(self, channels, padding=1):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=padding) for _ in range(2))

    def forward(self, x):
        y = self.first(x).relu()
        return self.second(y).relu() + F.avg_pool2d(y, 3, 1, self.first.padding)


@pytest.mark.parametrize(
    ("shape", "padding"), [((1, 96, 24, 24), 1), ((2, 99, 29, 22), 0), ((1, 160, 7, 8), (1, 1))], ids=str
)
@pytest.mark.parametrize("level", [2, 3])
def test_it_is_used_and_is_right(shape, padding, level):
    program = check(Residual(shape[1], padding).eval(), torch.randn(shape), levels=[level])
    assert kernels(program).count("transform") == 4


def test_only_level_3_takes_large_tiles():
    layer, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.randn(1, 64, 32, 32)
    sizes = [stepwell.compile(layer, (x,), opt_level=level).memory(x).weights for level in (1, 2, 3)]
    assert [size // (64 * 64 * 4) for size in sizes] == [9, 16, 36]


def test_an_infinity_reaches_only_its_own_windows():
    model, x = nn.Conv2d(96, 96, 3, padding=1).eval(), torch.randn(1, 96, 24, 24)
    x[0, 0, 9, 9] = torch.inf
    assert "transform" not in kernels(check(model, x, levels=[1]))
    spoiled = ~stepwell.compile(model, (x,))(x).isfinite().all(1)[0]
    assert spoiled[8:11, 8:11].all() and spoiled.sum() == 9


def test_a_window_of_zeros_gives_exactly_zero():
    def partial(x, mask):
        """Each result is scaled by how much of its window is valid, and a root shows any noise below 0."""
        valid = F.conv2d(mask.expand_as(x), torch.ones_like(weights), padding=1)
        energy = F.conv2d(x * x * mask, weights, padding=1)
        return torch.where(valid > 0, energy / valid, 0), energy.sqrt()

    weights, x, mask = torch.rand(64, 64, 3, 3), torch.randn(1, 64, 26, 26), torch.zeros(1, 1, 26, 26)
    mask[..., 5:12, 6:19] = 1
    program = check(partial, x, mask, levels=[2])
    assert "transform" in kernels(program)
    assert all((result != 0).sum() == 64 * 9 * 15 for result in program(x, mask))


def test_gradients_over_a_blank_background():
    """Results there are exactly 0 for the ReLU, and then exactly tied for the pool."""

    def loss(x, bias):
        hidden = F.conv2d(x, first, padding=1).relu() + bias
        return F.max_pool2d(F.conv2d(hidden, second, padding=1), 2).sum()

    first, second = torch.randint(-4, 5, (2, 64, 64, 3, 3)) / 4
    x, bias = torch.zeros(1, 64, 24, 24), torch.ones(64, 1, 1)
    x[..., 7:12, 9:15] = torch.randint(-4, 5, (64, 5, 6)) / 4
    inputs = x.requires_grad_(), bias.requires_grad_()
    assert_same(*(torch.autograd.grad(function(*inputs), inputs) for function in (strict(loss), loss)))


def test_open_sizes():
    model, shapes = Residual(64).eval(), ({0: Dim("batch"), 2: Dim("height", min=3), 3: Dim("width", min=3)},)
    program = check(model, torch.randn(2, 64, 9, 10), levels=[2], dynamic_shapes=shapes)
    assert kernels(program).count("pipeline") + kernels(program).count("transform") // 2 == 2
    for shape in ((1, 64, 3, 3), (3, 64, 16, 21)):
        x = torch.randn(shape)
        assert_same(program(x), model(x).detach())


def test_what_lies_beside_a_slice_is_not_read():
    x, w = torch.randn(1, 64, 64, 64), torch.randn(64, 64, 3, 3)
    x[:, :, 61:] = torch.nan
    check(lambda x, w: F.conv2d(x[:, :, :61], w), x, w, levels=[2])


def test_few_channels_stay_direct():
    assert "transform" not in kernels(check(nn.Conv2d(3, 8, 3).eval(), torch.randn(1, 3, 40, 40), levels=[2]))


def test_integers_stay_exact():
    graph, random = Graph(), np.random.default_rng(0)
    weights = random.choice(np.array([-128, 127, 3], np.int8), (96, 97, 3, 3))
    sums = graph.ConvInteger(graph.input("x", np.uint8, 1, 97, 23, 24), weights, np.uint8(200), pads=[1, 1, 1, 1])
    program, x = graph.compile(sums), random.choice(np.array([0, 255, 77], np.uint8), (1, 97, 23, 24))
    assert "transform" in kernels(program)
    expected = F.conv2d(torch.from_numpy(x).double() - 200, torch.from_numpy(weights).double(), padding=1)
    np.testing.assert_array_equal(program(x), expected.numpy())
