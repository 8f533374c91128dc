"""Decompositions of PyTorch's random operators into `rand`, `randn` and `randint`, for a model that is compiled whole.

Under `torch.compile` these operators run in PyTorch instead, on its own generator.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell.errors import InputError
from stepwell.frontends.pytorch.rewrites.registry import aten, like, require

SAMPLING: dict[Any, Callable[..., Any]] = {}


def _samples(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a decomposition. An operator that is given a generator stays as it is, and is refused."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def decompose(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if generator is None else NotImplemented

        SAMPLING.update(dict.fromkeys(operators, decompose))
        return function

    return register


def _uniform(x: Tensor) -> Tensor:
    """A number in [0, 1) for each element of a tensor, with at least the precision of f32."""
    return torch.rand(x.shape, dtype=torch.float64 if x.dtype == torch.float64 else torch.float32, device=x.device)


def _exponential(x: Tensor) -> Tensor:
    """A number that is never 0, from the exponential distribution."""
    draws = _uniform(x)
    return -torch.log1p(-draws.clamp(min=torch.finfo(draws.dtype).eps / 4))


def _filling(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The form of an operator that takes its shape, and by default its other options, from a tensor."""

    def fill(x: Tensor, *bounds: int, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        empty = torch.empty_like(x, dtype=dtype, device=device, **options)
        return like(empty, draw(*bounds, x.shape, dtype=empty.dtype, device=empty.device))

    return fill


_samples(aten.rand.generator)(aten.rand.default)
_samples(aten.randn.generator)(aten.randn.default)
_samples(aten.randint.low_generator)(aten.randint.low)
_samples(aten.randint.default, aten.randint.generator)(lambda high, size, **kw: aten.randint.low(0, high, size, **kw))
_samples(aten.rand_like.default)(_filling(torch.rand))
_samples(aten.randn_like.default)(_filling(torch.randn))
_samples(aten.randint_like.default, aten.randint_like.low_dtype)(_filling(torch.randint))


@_samples(aten.uniform.default)
def _between(x: Tensor, low: float = 0, high: float = 1) -> Tensor:
    if low > high:
        raise InputError(f"uniform_ has the lower bound {low}, which is above its upper bound {high}")
    draws = (_uniform(x) * (high - low) + low).to(x.dtype)
    return like(x, torch.where(draws < high, draws, low))  # rounding must not reach the upper bound


@_samples(aten.normal_functional.default)
def _normal_like(x: Tensor, mean: float = 0, std: float = 1) -> Tensor:
    return like(x, torch.randn(x.shape, dtype=x.dtype, device=x.device) * std + mean)


@_samples(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def _normal(mean: Any, std: Any = 1) -> Any:
    if isinstance(std, Tensor):
        require(std >= 0, "a standard deviation must not be negative")
    both = mean + std
    return torch.randn(both.shape, dtype=both.dtype, device=both.device) * std + mean


@_samples(aten.normal.float_float)
def _normal_of_size(mean: float, std: float, size: Any, **options: Any) -> Any:
    return aten.randn(size, **options) * std + mean


@_samples(aten.log_normal.default)
def _log_normal(x: Tensor, mean: float = 1, std: float = 2) -> Any:
    return _normal_like(x, mean, std).exp()


@_samples(aten.exponential.default)
def _waiting_time(x: Tensor, rate: float = 1) -> Tensor:
    return like(x, _exponential(x) / rate)


@_samples(aten.geometric.default)
def _geometric(x: Tensor, p: float) -> Tensor:
    return like(x, (_exponential(x) / -math.log1p(-p)).floor() + 1)


@_samples(aten.cauchy.default)
def _cauchy(x: Tensor, median: float = 0, sigma: float = 1) -> Tensor:
    return like(x, median + sigma * (math.pi * (_uniform(x) - 0.5)).tan())


@_samples(aten.bernoulli.default, aten.bernoulli.p, aten.bernoulli.Tensor)
def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    p = x if p is None else p
    if isinstance(p, Tensor):
        require((p >= 0) & (p <= 1), "a probability must be from 0 to 1")
    elif not 0 <= p <= 1:
        raise InputError(f"a probability must be from 0 to 1, and is {p}")
    return like(x, _uniform(x) < p)


@_samples(aten.randperm.default, aten.randperm.generator)
def _permutation(count: int, *, dtype: Any = torch.int64, device: Any = None, **options: Any) -> Tensor:
    return torch.randint(0, 2**62, (count,), device=device).argsort().to(dtype or torch.int64)


@_samples(aten.multinomial.default)
def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    weights = weights.double()
    require(weights.isfinite() & (weights >= 0), "a probability is negative, infinite or NaN")
    require((weights > 0).any(-1), "the probabilities of a distribution are all 0")
    if not replacement:  # the first to arrive, when each waits for an exponential time with its weight as the rate
        return (weights.log() - _exponential(weights).log()).topk(count).indices
    totals = weights.cumsum(-1)
    draws = torch.rand((*weights.shape[:-1], count), dtype=torch.float64, device=weights.device)
    return torch.searchsorted(totals, (1 - draws) * totals[..., -1:])
