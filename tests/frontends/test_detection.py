"""torchvision's operators for detection."""

import pytest
import torch
from helpers import assert_same, check
from torch.export import Dim
from torchvision import ops

import stepwell


def boxes(count, side=30):
    corners = torch.rand(count, 2) * side - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * side / 2], 1)


def test_suppression():
    def function(found, scores):
        kept = ops.nms(found, scores, 0.3)
        return kept, found[kept]

    count = Dim("count")
    program = stepwell.compile(function, (boxes(5), torch.rand(5)), dynamic_shapes=({0: count}, {0: count}))
    for size in (0, 1, 17, 300):
        inputs = boxes(size), torch.rand(size)
        assert_same(program(*inputs), function(*inputs))


@pytest.mark.parametrize(("samples", "aligned"), [(2, False), (-1, True)])
def test_regions(samples, aligned):
    regions = torch.cat([torch.randint(2, (7, 1)), boxes(7)], 1)
    check(lambda x, r: ops.roi_align(x, r, (3, 2), 0.5, samples, aligned), torch.randn(2, 19, 11, 13), regions)


@pytest.mark.parametrize("has_mask", [False, True])
def test_deformable_convolution(has_mask):
    def function(x, offset, weight, bias, mask):
        settings = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
        return ops.deform_conv2d(x, offset, weight, *[bias] * has_mask, **settings, mask=mask if has_mask else None)

    shapes = (2, 12, 9, 8), (2, 36, 5, 6), (4, 6, 3, 2), (4,), (2, 18, 5, 6)
    check(function, *map(torch.randn, shapes))
