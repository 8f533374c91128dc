"""PyTorch's own transformer layers, which call fused operators when no gradient is needed."""

import pytest
import torch
from helpers import assert_same, strict
from torch import nn


@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
@torch.no_grad()
def test_encoder_layer(activation, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation=activation, batch_first=True, norm_first=norm_first).eval()
    for parameter in layer.parameters():
        parameter.normal_(0, 0.5)
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    def function(x, padding):
        return layer(x), layer(x, src_key_padding_mask=padding), layer(x, torch.ones(5, 5).triu(1).bool(), padding)

    assert_same(strict(function)(x, padding), function(x, padding))


@torch.no_grad()
def test_multi_head_attention():
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8)

    def function(x):
        return layer(x, x, x), layer(x, x, x, average_attn_weights=False), layer(x, x, x, need_weights=False)

    assert_same(strict(function)(x), function(x))
