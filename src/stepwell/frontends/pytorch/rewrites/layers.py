"""Random masks, and gradients of activations, padding, normalization and losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.dropout import dropout
from stepwell.frontends.pytorch.rewrites.registry import aten, counting, rewrites, widened

_MEAN = 1  # among the reductions of a loss


@rewrites(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float, *, generator: torch.Generator | None = None) -> Any:
    """The mask of stochastic depth and of dropout by channel, from the same generator as dropout's."""
    if generator is not None or not 0 <= p <= 1:
        return NotImplemented
    return dropout(x, 1 - p, True)[1].to(x.dtype)


@rewrites(aten.hardshrink_backward.default, aten.softshrink_backward.default)
def _shrink_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x.abs() <= threshold, 0, gradient)


@rewrites(*(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)))
@widened
def _replication_pad_backward(gradient: Tensor, x: Tensor, amounts: Sequence[int]) -> Tensor:
    for dim, before in zip(reversed(range(x.ndim)), amounts[::2]):
        sources = (counting(gradient.shape[dim], x) - before).clamp(0, x.shape[dim] - 1)
        gradient = gradient.new_zeros(*gradient.shape[:dim], *x.shape[dim:]).index_add(dim, sources, gradient)
    return gradient


@rewrites(aten._weight_norm_interface_backward.default)
@widened
def _weight_norm_backward(
    gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(direction.ndim) if axis != dim]
    along = (gradient * direction).sum(others, keepdim=True) if others else gradient * direction
    norms = norms.reshape(along.shape)
    across = length.reshape(along.shape) / norms * (gradient - direction * along / norms.square())
    return across.contiguous(), (along / norms).reshape(length.shape)


@rewrites(aten.multi_margin_loss_backward.default)
def _multi_margin_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    p: int,
    margin: float,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
) -> Tensor:
    scores, target = torch.atleast_2d(x), target.reshape(-1, 1)
    is_target, excess = counting(scores.shape[1], x) == target, margin - scores.gather(1, target) + scores
    slopes = torch.where((excess > 0) & ~is_target, p * excess ** (p - 1), 0)
    slopes = torch.where(is_target, -slopes.sum(1, keepdim=True), slopes) * (1 if weight is None else weight[target])
    count = scores.numel() if reduction == _MEAN else scores.shape[1]
    return torch.reshape(slopes * gradient.reshape(-1, 1) / count, x.shape).contiguous()
