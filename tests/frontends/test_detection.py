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


def test_shapes_that_do_not_fit_are_refused():
    def suppress(found, scores):
        return ops.nms(found, scores, 0.3)

    with pytest.raises(stepwell.CompileError, match="4 numbers for each box"):
        stepwell.compile(suppress, (torch.rand(3, 5), torch.rand(3)))
    program = stepwell.compile(suppress, (boxes(3), torch.rand(3)), dynamic_shapes=({0: Dim("a")}, {0: Dim("b")}))
    with pytest.raises(stepwell.StepwellError, match="nms"):
        program(boxes(3), torch.rand(40))
    shapes = (1, 2, 3, 3), (1, 2, 3, 3), (4, 2, 1, 1), (3,)
    with pytest.raises(stepwell.CompileError, match="do not fit together"):
        stepwell.compile(lambda *given: ops.deform_conv2d(*given), tuple(map(torch.randn, shapes)))


def test_an_infinite_offset_samples_zero():
    offset = torch.zeros(1, 2, 3, 3)
    offset[0, :, 1, :2] = torch.tensor([[torch.inf, 0], [0, -torch.inf]])
    check(lambda *given: ops.deform_conv2d(*given), torch.randn(1, 2, 3, 3), offset, torch.randn(4, 2, 1, 1))
