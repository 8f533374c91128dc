"""The fused operators that `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` call for inference."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, rewrites

_MASKS_KEYS = 1  # the kind of mask that is `[batch, keys]`; the others broadcast as they are


@rewrites(aten._native_multi_head_attention.default)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    gives_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Compute attention with its projections. Each element of the mask that is not zero hides a key, in any type."""
    query, key, value = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = (query / math.sqrt(width // heads)) @ key.mT
    if mask is not None:
        hidden = mask[:, None, None] if mask_kind == _MASKS_KEYS and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if averages else weights) if gives_weights else None


@rewrites(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Tensor:
    projections: tuple[Tensor, Tensor, Tensor, Tensor] = arguments[0], arguments[1], arguments[2], arguments[3]
    gelu, norm_first, eps = arguments[4:7]
    first_norm, second_norm, up, down = (arguments[start : start + 2] for start in range(7, 15, 2))
    mask, mask_kind = (*arguments[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if gelu else hidden.relu(), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x.contiguous()
