"""Lower precision, and the dot products that it and quantized graphs use."""

import numpy as np
import pytest
import torch
from helpers import compile_here, relative_error, strict
from onnx_graph import Graph
from torch import nn

import stepwell
from fuzz.variants import compiling_as
from stepwell.targets.cpu import target as cpu


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(nn.Conv2d(3, 18, 3, 2, 1), nn.ReLU(), nn.Conv2d(18, 67, 1, 2))
        self.head = nn.Linear(67, 45)

    def forward(self, x):
        return self.head(self.convolutions(x).flatten(2).mT.tanh())


def with_dots(monkeypatch, *kinds):
    """Those that this processor lacks are lowered to ordinary arithmetic."""
    compile_here(monkeypatch)
    monkeypatch.setattr(cpu._Preferences, "dots", kinds)


@pytest.mark.parametrize(
    ("precision", "dots", "most"),
    [("bf16", (), 4e-3), ("bf16", ("bf16",), 6e-3), ("int8", ("i16",), 1e-2), ("int8", ("u8",), 2e-2)],
)
@torch.no_grad()
def test_the_error_is_that_of_the_type(monkeypatch, precision, dots, most):
    with_dots(monkeypatch, *dots)
    model, x = Network().eval(), torch.randn(2, 3, 17, 19)
    x[1] *= 1e-3  # each image has its own scale
    program = stepwell.compile(model, (x,), precision=precision)
    assert all(1e-4 < relative_error(*pair) < most for pair in zip(program(x), model(x)))
    x[0, 0, 0, 0] = torch.nan
    assert program(x)[0, 0].isnan().all() and program(x)[1].isfinite().all()
    assert relative_error(program(torch.zeros_like(x)), model(torch.zeros_like(x))) < most


@pytest.mark.parametrize(("precision", "share"), [("bf16", 0.52), ("int8", 0.27)])
@torch.no_grad()
def test_weights_shrink_and_torch_compile_agrees(precision, share):
    layer, x = nn.Linear(256, 256).eval(), torch.randn(1, 256)
    program = stepwell.compile(layer, (x,), precision=precision)
    assert program.memory(x).weights < share * stepwell.compile(layer, (x,)).memory(x).weights
    assert relative_error(strict(layer, freeze=True, precision=precision)(x), program(x)) < 1e-6


def test_live_weights_say_that_they_stay_as_they_are():
    with torch.no_grad(), pytest.warns(UserWarning, match="only frozen weights"):
        strict(nn.Linear(16, 16), precision="int8")(torch.ones(16))


def test_a_target_that_cannot_says_so():
    with pytest.raises(stepwell.UnsupportedError, match="precision='int8' is not supported on this target"):
        stepwell.lower(torch.neg, (torch.ones(1),), target="cuda:sm_80", to="kernels", precision="int8")


@pytest.mark.parametrize("dots", [(), ("i16",), ("u8",), ("i8",)])
def test_quantized_products_are_exact(monkeypatch, dots):
    with_dots(monkeypatch, *dots)
    graph, random = Graph(), np.random.default_rng(0)
    x, weights = (random.integers(0, 256, shape, np.uint8) for shape in ((2, 7, 6, 5), (21, 7, 2, 3)))
    matrix = random.choice(np.array([-128, 127], np.int8), (5, 19))
    image = graph.input("x", np.uint8, *x.shape)
    sums = graph.ConvInteger(image, weights, np.uint8(9), np.uint8(130), pads=[1, 1, 0, 1])
    first, second = graph.compile(sums, graph.MatMulInteger(image, matrix, np.uint8(255)))(x)
    centred = nn.functional.pad(torch.from_numpy(x).double() - 9, (1, 1, 1, 0))
    np.testing.assert_array_equal(first, torch.conv2d(centred, torch.from_numpy(weights).double() - 130))
    np.testing.assert_array_equal(second, (x.astype(int) - 255) @ matrix)


@pytest.mark.parametrize("variant", ["x86-64-v3", "x86-64-v4-dot", "aarch64-dot"])
def test_products_of_one_word_or_a_few(variant):
    """The first addition of such a sum is folded away, so a dot product's use may be anything."""
    graph, random = Graph(), np.random.default_rng(0)
    matrices = [random.integers(-128, 128, (depth, 16), np.int8) for depth in (2, 4, 8)]
    inputs = [random.integers(0, 256, (4, len(matrix)), np.uint8) for matrix in matrices]
    given = [graph.input(f"x{number}", np.uint8, *x.shape) for number, x in enumerate(inputs)]
    with compiling_as(variant) as selected:
        program = graph.compile(*(graph.MatMulInteger(x, matrix, np.uint8(7)) for x, matrix in zip(given, matrices)))
    assert selected
    for result, x, matrix in zip(program(*inputs), inputs, matrices):
        np.testing.assert_array_equal(result, (x.astype(int) - 7) @ matrix)


@pytest.mark.parametrize("depth", [16, 64])
@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        ("cpu:x86-64-v3", "int8", "vpmaddwd"),
        ("cpu:x86-64-v4-dot", "int8", "vpdpbusd"),
        ("cpu:x86-64-v4-dot", "bf16", "vdpbf16ps"),
        ("cpu:aarch64-dot", "int8", "sdot"),
    ],
)
def test_the_instruction(target, precision, instruction, depth):
    text = stepwell.lower(nn.Linear(depth, 64), (torch.ones(6, depth),), target=target, to="asm", precision=precision)
    assert instruction in str(text)


@torch.no_grad()
def test_denormals_are_flushed_in_products_alone_and_only_at_level_2():
    def function(x, w):
        return x @ w, x * 2

    x, w = torch.full((300, 64), 1e-39), torch.full((64, 300), 1e10)
    (exact, _), (flushed, doubled) = (stepwell.compile(function, (x, w), opt_level=level)(x, w) for level in (1, 2))
    assert exact.min() > 0 and not flushed.any() and torch.equal(doubled, x * 2)
    assert (torch.full((1 << 20,), 1e-39) * 2).min() > 0, "every thread's mode is restored"
