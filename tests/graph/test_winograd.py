import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, kernels
from onnx_graph import Graph
from torch import nn
from torch.export import Dim

import stepwell
from stepwell.targets import find_target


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
def test_it_is_used_and_is_right(shape, padding):
    program = check(Residual(shape[1], padding).eval(), torch.randn(shape), levels=[2])
    assert kernels(program).count("transform") == 4


def test_level_1_keeps_an_infinity_to_its_own_windows():
    model, x = nn.Conv2d(96, 96, 3, padding=1).eval(), torch.randn(1, 96, 24, 24)
    x[0, 0, 9, 9] = torch.inf
    assert "transform" not in kernels(check(model, x, levels=[1]))
    spoiled = ~stepwell.compile(model, (x,))(x).isfinite().all(1)[0]
    assert spoiled[8:11, 8:11].all() and not spoiled[:4].any() and not spoiled[12:].any()


def test_open_sizes():
    model, shapes = Residual(64).eval(), ({0: Dim("batch"), 2: Dim("height", min=3), 3: Dim("width", min=3)},)
    program = check(model, torch.randn(2, 64, 9, 10), levels=[2], dynamic_shapes=shapes)
    assert kernels(program).count("transform") == 4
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
    assert ("transform" in kernels(program)) == ("i16" in find_target("cpu").preferences.dots)
    expected = F.conv2d(torch.from_numpy(x).double() - 200, torch.from_numpy(weights).double(), padding=1)
    np.testing.assert_array_equal(program(x), expected.numpy())
