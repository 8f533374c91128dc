"""Classes of arguments and results that `torch.export` accepts."""

import pytest
import torch
from helpers import assert_same
from torch.utils import _pytree as pytree

import stepwell


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


pytree.register_pytree_node(Pair, lambda pair: ([pair.first, pair.second], None), lambda parts, _: Pair(*parts))


def test_a_class_that_is_registered_without_keys(tmp_path):
    program = stepwell.compile(lambda x: Pair(x + 1, [x * 2]), (x := torch.randn(3),))
    assert type(program(x)) is Pair
    assert_same(program(x), Pair(x + 1, [x * 2]))
    program.save(tmp_path / "saved.stepwell")
    assert_same(stepwell.load(tmp_path / "saved.stepwell")(x).second, [x * 2])


@pytest.mark.models
@torch.no_grad()
def test_a_diffusers_unet():
    from diffusers import UNet2DConditionModel

    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = UNet2DConditionModel(
        block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=24, **blocks
    ).eval()
    inputs = torch.randn(2, 4, 16, 16), torch.tensor(10), torch.randn(2, 7, 24)
    assert_same(stepwell.compile(model, inputs)(*inputs), model(*inputs))
