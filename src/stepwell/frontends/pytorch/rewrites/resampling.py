"""Antialiased resizing: one dimension at a time, with a filter that widens as the image shrinks."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from stepwell.frontends.pytorch.rewrites.registry import aten, counting, rewrites, widened


def cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic filter, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return torch.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * a)


@dataclass(frozen=True)
class _Filter:
    radius: int
    weight: Callable[[Tensor], Tensor]  # of a distance below the radius

    def taps(self, x: Tensor, old: Any, new: Any, aligned: bool, factor: float | None) -> tuple[Tensor, Tensor]:
        """The positions that each new pixel reads, and their weights, as `[new, taps]`."""
        reach: Any
        if factor and not aligned:
            scale, reach = x.new_full([], 1 / factor), math.ceil(self.radius / factor)
        else:
            above, below = ((old - 1) * torch.sym_min(new - 1, 1), torch.sym_max(new - 1, 1)) if aligned else (old, new)
            scale, reach = x.new_full([], above).div(below), (self.radius * above + below - 1) // below
        width, centers = scale.clamp(min=1), scale * (counting(new, x).to(x.dtype)[:, None] + 0.5)
        first = (centers - self.radius * width + 0.5).long().clamp(min=0)
        positions = first + counting(2 * torch.sym_max(reach, self.radius) + 1, x)
        distances = ((positions - centers + 0.5) / width).abs()
        counts = positions < (centers + self.radius * width + 0.5).long().clamp(max=old)
        weights = torch.where(counts & (distances < self.radius), self.weight(distances), 0)
        total = weights.sum(1, keepdim=True)
        # A tap that does not count reads the first pixel again, so that a NaN outside the window stays outside.
        return torch.where(counts, positions, first).clamp(max=old - 1), weights / torch.where(total == 0, 1, total)


def _resize(
    kind: _Filter,
    x: Tensor,
    size: Sequence[int],
    aligned: bool,
    height: float | None = None,
    width: float | None = None,
) -> Any:
    if not x.is_floating_point():
        return NotImplemented  # PyTorch resizes bytes in fixed point
    layout = suggest_memory_format(x)
    for new, factor in ((size[1], width), (size[0], height)):
        if new != x.shape[-1]:
            positions, weights = kind.taps(x, x.shape[-1], new, aligned, factor)
            x = (aten._unsafe_index(x, [None, None, None, positions]) * weights).sum(-1)
        x = x.mT
    return x.clone(memory_format=layout)


def _resize_backward(
    kind: _Filter,
    gradient: Tensor,
    size: Sequence[int],
    shape: Sequence[int],
    aligned: bool,
    height: float | None = None,
    width: float | None = None,
) -> Tensor:
    for old, factor in ((shape[3], width), (shape[2], height)):
        positions, weights = kind.taps(gradient, old, gradient.shape[-1], aligned, factor)
        zeros = gradient.new_zeros(*gradient.shape[:-1], old)
        gradient = aten.index_put(zeros, [None, None, None, positions], gradient[..., None] * weights, True).mT
    return gradient.contiguous()


for _name, _kind in {
    "bilinear": _Filter(1, lambda distance: 1 - distance),
    "bicubic": _Filter(2, lambda distance: cubic(distance, -0.5)),
    "lanczos": _Filter(3, lambda distance: distance.sinc() * (distance / 3).sinc()),
}.items():
    for _suffix, _function in (("", _resize), ("_backward", _resize_backward)):
        if hasattr(aten, _operator := f"_upsample_{_name}2d_aa{_suffix}"):  # Lanczos is new in PyTorch
            rewrites(getattr(aten, _operator).default)(widened(functools.partial(_function, _kind)))
