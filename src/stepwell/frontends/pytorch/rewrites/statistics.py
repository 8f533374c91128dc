"""Histograms, modes and running sums of exponentials."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, counting, require, rewrites, widened


@rewrites(aten.logcumsumexp.default, aten._logcumsumexp.default)
@widened
def _log_cumulative_sum(x: Tensor, dim: int) -> Any:
    """Compute running sums of exponentials in steps, each of which doubles the span that an element covers.

    To subtract one maximum from a whole line would lose its small terms.
    """
    if x.is_complex():
        return NotImplemented
    totals, span = torch.atleast_1d(x).transpose(dim, -1), 1
    while span < totals.shape[-1]:
        totals, span = torch.logaddexp(totals, F.pad(totals, (span, -span), value=-math.inf)), 2 * span
    return totals.transpose(dim, -1).reshape(x.shape).clone(memory_format=torch.contiguous_format)


@rewrites(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    """The least of the commonest values, and its last position."""
    values, positions = torch.atleast_1d(x).transpose(dim, -1).sort(stable=True)
    ranks = counting(values.shape[-1], x)
    starts = torch.where(values != values.roll(1, -1), ranks, 0).cummax(-1).values
    best = (ranks - starts).argmax(-1, keepdim=True)
    results = (part.gather(-1, best).transpose(dim, -1) for part in (values, positions))
    return tuple((part if keepdim and x.ndim else part.squeeze(dim)).contiguous() for part in results)


@rewrites(aten.histc.default)
def _histogram(x: Tensor, bins: int = 100, lower: float = 0, upper: float = 0) -> Any:
    dtype, is_whole = x.dtype, x.is_cuda and not x.is_floating_point()  # only a GPU counts integers
    if dtype not in (torch.float32, torch.float64) and not is_whole:
        return NotImplemented  # PyTorch rounds both the bins and the counts
    x, lower, upper = (x.flatten().long(), int(lower), int(upper)) if is_whole else (x.flatten(), lower, upper)
    low, high = x.aminmax() if lower == upper and x.numel() else (x.new_full([], lower), x.new_full([], upper))
    require(low.isfinite() & high.isfinite() & (low <= high), "the range of a histogram must be finite and in order")
    low, high = low - (low == high).int(), high + (low == high).int()
    inside = (x >= low) & (x <= high)
    places = torch.div((x - low) * bins, high - low, rounding_mode="trunc" if is_whole else None)
    chosen = torch.where(inside, places, 0).long().clamp(max=bins - 1)
    return chosen.new_zeros(bins).index_add(0, chosen, inside.long()).to(dtype)
