"""Which operators PyTorch rewrites into simpler ones while it traces: all that have no lowering of their own."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from stepwell.errors import InputError
from stepwell.frontends.pytorch.support import has_lowering

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]

# PyTorch has decompositions for these, but leaves them out of its core set.
_BEYOND_CORE = [
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten.arange,
    aten.split_with_sizes,
    aten.upsample_bicubic2d,
    aten.upsample_bilinear2d,
    aten.upsample_nearest1d,
    aten.upsample_nearest2d,
    aten.upsample_nearest3d,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.reflection_pad3d,
    aten.replication_pad1d,
    aten.replication_pad2d,
    aten.replication_pad3d,
]


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's own decomposition scales both operands, and returns the weights where the log-sum-exp belongs."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    if key.shape[1] != query.shape[1]:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    scores = query.to(dtype) @ key.to(dtype).transpose(-1, -2) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    result = aten._safe_softmax(scores, -1) @ value.to(dtype)
    peak = scores.amax(-1, keepdim=True)
    total = torch.where(peak == -math.inf, 0, (scores - peak).exp().sum(-1, keepdim=True).log() + peak)
    # With the strides of the real operator, on which the views that follow it were traced.
    return torch.empty_like(query).copy_(result), total.squeeze(-1).transpose(1, 2).contiguous().transpose(1, 2)


@functools.cache
def _built_in() -> Table:
    table = {**core_aten_decompositions(), **get_decompositions(_BEYOND_CORE)}
    table[aten._scaled_dot_product_flash_attention_for_cpu.default] = _attention
    return {operator: function for operator, function in table.items() if not has_lowering(operator)}


def decomposition_table(extra: Mapping[Any, Callable[..., Any]] | None) -> Table:
    """The built-in table, with the user's additions."""
    table = dict(_built_in())
    for key, function in (extra or {}).items():
        key = getattr(key, "_opoverload", key)  # what `torch.library.custom_op` returns
        if not isinstance(key, torch._ops.OpOverload | torch._ops.OpOverloadPacket) or not callable(function):
            raise InputError(f"option 'decompositions' maps PyTorch operators to functions, not {key!r} to {function!r}")
        overloads = [key] if isinstance(key, torch._ops.OpOverload) else [getattr(key, name) for name in key.overloads()]
        table.update(dict.fromkeys(overloads, function))
    return table
