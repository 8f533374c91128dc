"""Sampling images and volumes at the points of a grid, and the gradients of that."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, counting, rewrites, widened
from stepwell.frontends.pytorch.rewrites.resampling import cubic

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHARPNESS = -0.75  # of the cubic filter


@dataclass(frozen=True)
class _Tap:
    """A pixel along one axis for each point, its weight, and that weight's derivative by the grid's coordinate."""

    position: Tensor
    weight: Any
    slope: Any


@dataclass(frozen=True)
class _Axis:
    size: int
    padding: int
    aligned: bool
    nan_is_last: bool  # where PyTorch's clamp sends a NaN: to the first pixel of an image, and the last of a volume

    def _padded(self, at: Tensor) -> tuple[Tensor, Any]:
        """Bring a position inside the axis as the padding mode says, and return it with its derivative."""
        slope: Any = 1
        if self.padding == _REFLECTION:
            edge, span = (0, self.size - 1) if self.aligned else (-0.5, self.size)
            phase = (at - edge).abs().fmod(2 * torch.sym_max(span, 1))
            slope = torch.where((phase < span) ^ (at < edge), 1, -1)
            at = torch.where(phase < span, phase, 2 * span - phase) + edge
        if self.padding != _ZEROS:
            slope = slope * ((at > 0) & (at < self.size - 1))
            at = at.nan_to_num(math.inf if self.nan_is_last else 0).clamp(0, self.size - 1)
        return at, slope

    def taps(self, coordinate: Tensor, mode: int) -> list[_Tap]:
        scale = coordinate.new_full([], self.size - self.aligned) / 2
        at = (coordinate + 1) * scale - (0 if self.aligned else 0.5)
        if mode == _CUBIC:
            return [self._cubic_tap(at, step, scale) for step in (-1, 0, 1, 2)]
        at, slope = self._padded(at)
        if mode == _NEAREST:
            return [_Tap(at.round(), 1, 0)]
        low = at.floor()
        return [_Tap(low, 1 - (at - low), -scale * slope), _Tap(low + 1, at - low, scale * slope)]

    def _cubic_tap(self, at: Tensor, step: int, scale: Tensor) -> _Tap:
        a, distance = _SHARPNESS, (at - at.floor() - step).abs()
        near, far = (3 * (a + 2) * distance - 2 * (a + 3)) * distance, ((3 * distance - 10) * distance + 8) * a
        slope = (near if step in (0, 1) else far) * (-scale if step > 0 else scale)
        return _Tap(self._padded(at.floor() + step)[0], cubic(distance, a), slope)


@dataclass(frozen=True)
class _Corner:
    """One tap from each axis, in the order of the grid's coordinates. Tensors are `[batch, points, 1]`."""

    taps: Sequence[_Tap]
    inside: Tensor
    index: list[Tensor]  # into `[batch, pixels, channels]`

    @property
    def weight(self) -> Any:
        return math.prod(tap.weight for tap in self.taps)

    def slope(self, axis: int) -> Any:
        return math.prod(tap.slope if number == axis else tap.weight for number, tap in enumerate(self.taps))

    def read(self, x: Tensor, factor: Any) -> Tensor:
        values = aten._unsafe_index(x.flatten(2).mT, self.index)
        # The two formulas differ only where a coordinate is not finite, as PyTorch's for images and volumes do.
        if x.ndim == 4:
            return torch.where(self.inside, values, 0) * factor  # type: ignore[no-any-return]
        return torch.where(self.inside, values * factor, 0)


def _corners(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Iterator[_Corner]:
    sizes, coordinates = x.shape[:1:-1], grid.flatten(1, -2).split(1, -1)
    axes = [_Axis(size, padding, aligned, x.ndim == 5).taps(at, mode) for size, at in zip(sizes, coordinates)]
    for taps in itertools.product(*axes):
        tests = ((tap.position >= 0) & (tap.position < size) for tap, size in zip(taps, sizes))
        inside = functools.reduce(operator.and_, tests)
        offset = sum(tap.position.long() * math.prod(sizes[:axis]) for axis, tap in enumerate(taps))
        yield _Corner(taps, inside, [counting(x.shape[0], x)[:, None], torch.where(inside, offset, 0)[..., 0]])


@rewrites(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
@widened
def _sample(x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    terms = (corner.read(x, corner.weight) for corner in _corners(x, grid, mode, padding, aligned))
    return functools.reduce(torch.add, terms).mT.reshape(*x.shape[:2], *grid.shape[1:-1]).contiguous()


@rewrites(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default)
@widened
def _sample_backward(
    gradient: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor]:
    gradient, corners = gradient.flatten(2).mT, list(_corners(x, grid, mode, padding, aligned))
    of_x = x.new_zeros(x.flatten(2).mT.shape)
    for corner in corners:
        of_x = of_x.index_put(tuple(corner.index), torch.where(corner.inside, gradient * corner.weight, 0), True)
    of_grid = [
        (gradient * sum(corner.read(x, corner.slope(axis)) for corner in corners)).sum(-1)
        for axis in range(grid.shape[-1])
    ]
    return of_x.mT.reshape(x.shape).contiguous() if wanted[0] else None, torch.stack(of_grid, -1).view(grid.shape)
