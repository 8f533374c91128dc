"""The numbers of each kernel family, on shapes that are empty, one, prime, or just past a tile or a cache block."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, check
from torch import nn

import stepwell

AUTO = torch.export.Dim.AUTO


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (0, 5, 3),
        (3, 0, 4),
        (4, 5, 0),
        (1, 1, 1),
        (1, 517, 67),
        (67, 517, 1),
        (2, 33, 17),
        (7, 13, 17),
        (49, 2304, 131),
        (601, 17, 65),
        (13, 9001, 19),
    ],
)
def test_linear_with_packed_and_with_live_weights(rows, depth, columns):
    x, w, b = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    check(lambda x: F.gelu(F.linear(x, w, b)), x, levels=[2])
    check(lambda x, w, v: (F.linear(x, w, b).relu(), x @ v), x, w, w.T.contiguous(), levels=[2])


def test_the_largest_of_many_products_is_no_sum():
    """A deep sum goes in several passes, whose results are added."""
    check(lambda a, b: (a[:, :, None] * b).amax(1), torch.randn(40, 4096), torch.randn(4096, 24), levels=[2])


def test_a_choice_by_a_function_of_a_short_loop():
    def repeated(x, y):
        pair = torch.stack([x + y, x - y])
        return pair.repeat_interleave(3, 0) * 2, pair.repeat(3, 1) * 2, torch.cat([x[None], y[None]]).repeat(2, 1)

    check(repeated, torch.randn(19), torch.randn(19), levels=[2])


def test_batched_products():
    a, b = torch.randn(2, 3, 19, 23), torch.randn(2, 3, 23, 29)
    check(lambda a, b: (a @ b, a.mT @ a, a @ b[0, 0], a[:, :1] @ b), a, b)


@pytest.mark.parametrize(
    ("shape", "outputs", "options"),
    [
        ((1, 3, 61, 59), 17, {"kernel_size": 7, "stride": 2, "padding": 3}),
        ((2, 256, 7, 9), 40, {"kernel_size": 3, "padding": 1}),
        ((1, 48, 97, 101), 19, {"kernel_size": 3, "padding": 2, "dilation": 2}),
        ((3, 12, 11, 13), 18, {"kernel_size": (1, 5), "stride": (2, 1), "padding": (0, 2), "groups": 3}),
        ((2, 37, 53, 47), 37, {"kernel_size": 3, "stride": 2, "padding": 1, "groups": 37}),
        ((1, 8, 9, 9), 16, {"kernel_size": 5, "padding": 2, "groups": 8}),
        ((1, 5, 1, 1), 7, {"kernel_size": 3, "padding": 1}),
        ((1, 1, 17, 40), 1, {"kernel_size": 3}),
        ((0, 3, 5, 5), 4, {"kernel_size": 3}),
    ],
)
def test_convolution_with_packed_and_with_live_weights(shape, outputs, options):
    layer, x = nn.Conv2d(shape[1], outputs, **options), torch.randn(shape)
    check(layer, x, levels=[2])
    check(lambda x, w: layer._conv_forward(x, w, None), x, layer.weight.detach(), levels=[2])


def test_convolution_in_one_and_three_dimensions():
    check(nn.Conv1d(5, 19, 4, 3, 2), torch.randn(2, 5, 301))
    check(nn.Conv3d(4, 9, 3, (1, 2, 1), 1), torch.randn(1, 4, 5, 9, 7))


def test_pooling():
    def pools(x):
        return (
            F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x, 2, 3, dilation=2, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, (5, 3)),
        )

    check(pools, torch.randn(2, 19, 12, 13))


@pytest.mark.parametrize("shape", [(1, 1), (0, 7), (5, 3), (33, 197), (3, 70001)])
def test_rows_and_columns(shape):
    check(
        lambda x: (x.softmax(1), x.log_softmax(0), F.layer_norm(x, shape[1:]), x.abs().sum(0), x.argmax(1), x.T + 1),
        torch.randn(shape),
        levels=[2],
    )


@torch.no_grad()
def test_every_dimension_open():
    def function(x, w):
        return (x @ w).tanh(), x.softmax(1), x.abs().sum(0), torch.cat([x.T, w], 1), F.pad(x, (1, 2))

    program = stepwell.compile(
        function, (torch.randn(4, 5), torch.randn(5, 6)), dynamic_shapes=({0: AUTO, 1: AUTO},) * 2
    )
    for rows, depth, columns in ((1, 1, 1), (0, 3, 2), (2, 0, 3), (7, 17, 33), (131, 300, 15), (3, 9000, 70)):
        inputs = torch.randn(rows, depth), torch.randn(depth, columns) / (1 + depth)
        assert_same(program(*inputs), function(*inputs))


@torch.no_grad()
def test_open_image_size():
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, 2, 1),
        nn.MaxPool2d(3, 1, 1),
        nn.Conv2d(20, 20, 3, 1, 1, groups=20),
        nn.Conv2d(20, 9, 3, padding=1),
    )
    program = stepwell.compile(model, (torch.randn(2, 3, 12, 14),), dynamic_shapes=({0: AUTO, 2: AUTO, 3: AUTO},))
    for shape in ((1, 3, 5, 7), (3, 3, 201, 33), (1, 3, 8, 499)):
        x = torch.randn(shape)
        assert_same(program(x), model(x))


@pytest.mark.parametrize("level", [0, 2])
def test_long_sums_stay_accurate(level):
    x = torch.full((2**25,), 0.1)
    means = stepwell.compile(lambda x: (x.mean(), x.view(-1, 8).mean(0)[0]), (x,), opt_level=level)(x)
    assert [mean.item() for mean in means] == pytest.approx([0.1, 0.1], rel=2e-6)
