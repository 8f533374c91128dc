"""Pooling and resampling at the edges of their windows."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check, strict
from torch import nn

import stepwell


def test_windows_that_overhang():
    def function(x):
        averages = [F.avg_pool2d(x, (3, 2), 2, (1, 0), True, counted) for counted in (False, True)]
        return [*averages, F.avg_pool2d(x, 2, 3, 1, True), F.max_pool2d(x - 9, 2, 3, 1, ceil_mode=True)]

    check(function, torch.randn(2, 3, 6, 5))


def test_resizing_to_and_from_one_pixel():
    def function(x):
        return [
            F.interpolate(source, size, mode=mode, align_corners=aligned, antialias=smooth)
            for source, size in ((x, (1, 1)), (x[..., :1, :1], (2, 3)))
            for mode, aligned, smooth in (
                ("bilinear", False, False),
                ("bicubic", True, False),
                ("bilinear", True, True),
            )
        ]

    check(function, torch.randn(1, 2, 5, 8), levels=(2,))


def test_antialiasing_keeps_a_nan_inside_its_window():
    x = torch.randn(1, 2, 17, 23).contiguous(memory_format=torch.channels_last)
    x[0, 0, 8, 11] = math.nan
    check(lambda x: [F.interpolate(x, (7, 5), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")], x)


def test_grid_points_that_are_far_away():
    def function(x, grid):
        images = [F.grid_sample(x[:, :, 0], grid[:, 0, ..., :2], "bilinear", way, False) for way in ("zeros", "border")]
        return [*images, *(F.grid_sample(x, grid, "bilinear", way, False) for way in ("zeros", "border"))]

    x, grid = torch.randn(1, 2, 3, 4, 5), torch.rand(1, 1, 1, 7, 3)
    x[0, 0, 0, 0, 0] = math.inf
    grid[0, 0, 0, :5, 0] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -3])
    check(function, x, grid, levels=(2,))


def test_one_compilation_serves_other_sizes_forward_and_backward():
    def function(x):
        smooth = F.interpolate(x, (4, 3), mode="bilinear", antialias=True)
        return (
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True).square().sum() + (F.adaptive_avg_pool2d(x, (4, 3)) * smooth).sum()
        )

    compiled = strict(function, dynamic=True)
    for height, width in ((9, 11), (13, 19)):
        x = torch.randn(1, 2, height, width, requires_grad=True)
        assert_same(torch.autograd.grad(compiled(x), x), torch.autograd.grad(function(x), x))


@pytest.mark.parametrize(
    "window",
    [nn.Conv2d(2, 2, 3, padding=1), nn.ConvTranspose2d(2, 2, 5, 2), nn.MaxPool2d(1), nn.AdaptiveAvgPool2d(3)],
)
def test_open_size_that_is_smaller_than_the_window_is_refused(window):
    x = torch.randn(1, 2, 4, 7)
    program = stepwell.compile(window, (x,), dynamic_shapes=({3: torch.export.Dim.AUTO},))
    assert_same(program(x[..., :1]), window(x[..., :1]).detach())
    with pytest.raises(stepwell.InputError, match="does not fit the model"):
        program(torch.empty(1, 2, 4, 0))
