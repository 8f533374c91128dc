"""Kernels are cut finely enough for many threads, and give the same bits however they are cut."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Function, assert_same, kernels
from torch import nn

import stepwell
from fuzz.variants import with_cores

OPEN = torch.export.Dim("rows", max=4096)


def busy(program, inputs, threads):
    (kernel, *_) = program.profile(*inputs).kernels
    return kernel.tiles / (math.ceil(kernel.tiles / threads) * threads)


def assert_same_on_any_team(program, inputs, expected):
    program.threads = 1
    assert_same(alone := program(*inputs), expected)
    with with_cores(33):
        for program.threads in (2, 5, 16, 33):
            assert torch.equal(program(*inputs), alone)


CASES = {
    "product": (nn.Linear(250, 515), (131, 250)),
    "deep product": (nn.Linear(4096, 256), (97, 4096)),
    "product of inputs": (Function(lambda x: x @ x.T), (259, 190)),
    "convolution": (nn.Conv2d(17, 70, 3, stride=2, padding=1), (2, 17, 61, 59)),
    "depthwise": (nn.Conv2d(80, 80, 7, padding=3, groups=80), (1, 80, 45, 43)),
    "attention": (Function(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)), (1, 8, 1000, 16)),
    "norm": (nn.LayerNorm(700), (301, 700)),
    "one long line": (Function(lambda x: x.tanh()), (1_000_003,)),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_saved_program_has_pieces_for_many_threads(name, tmp_path):
    model, inputs = CASES[name][0], [torch.randn(CASES[name][1])]
    stepwell.compile(model, inputs, threads=1).save(tmp_path / "model.stepwell")
    program = stepwell.load(tmp_path / "model.stepwell")
    assert busy(program, inputs, 32) > 0.7
    assert_same_on_any_team(program, inputs, model(*inputs))


@torch.no_grad()
def test_open_sizes_have_pieces_only_when_they_are_large():
    model = nn.Linear(64, 192)
    program = stepwell.compile(model, (torch.randn(9, 64),), dynamic_shapes=({0: OPEN},))
    assert program.profile(torch.randn(2, 64)).kernels[0].tiles <= 3
    assert program.profile(torch.randn(1000, 64)).kernels[0].tiles > 128
    for rows in (2, 37, 211, 1000):
        assert_same_on_any_team(program, [x := torch.randn(rows, 64)], model(x))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Function(lambda x: x.sum()), (3 << 20,)),
        (Function(lambda x: x.amax(0)), (1 << 16, 40)),
        (Function(lambda x: x.T @ x), (40_000, 24)),
        (nn.Linear(1280, 1000), (1, 1280)),
    ],
)
@torch.no_grad()
def test_a_reduction_with_few_results_is_cut_along_its_depth(model, shape):
    x = torch.rand(shape)
    program, expected = stepwell.compile(model, (x,)), model.double()(x.double()).float()
    assert len(kernels(program)) == 2 and program.profile(x).kernels[0].tiles >= 16
    assert_same_on_any_team(program, [x], expected)


def test_a_depth_with_no_divisor_stays_whole():
    x = torch.rand(1_000_003)
    program = stepwell.compile(torch.sum, (x,))
    assert len(kernels(program)) == 1
    assert_same(program(x), x.double().sum().float())
