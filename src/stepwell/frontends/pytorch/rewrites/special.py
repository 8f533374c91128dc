"""The gamma, zeta, error and modified Bessel functions and their relatives, computed in f64 from their series."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, rewrites

# The Bernoulli numbers by their index, and how far a recurrence must move an argument for their series to suit f64.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_SHIFT = 12
# Below this a Bessel function's power series is used, and above it the asymptotic one. Both then reach f64's precision.
_BESSEL_LIMIT, _POWER_TERMS, _ASYMPTOTIC_TERMS = 20, 36, 24


def _in_f64(function: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return function(x.double()).to(x.dtype if x.is_floating_point() else torch.get_default_dtype())


def _special(operator: Any) -> Callable[[Callable[[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    def register(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        rewrites(operator.default)(functools.partial(_in_f64, function))
        return function

    return register


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluate a polynomial whose coefficients are listed from the constant term up."""
    return functools.reduce(
        lambda total, term: total * x + term, coefficients[-2::-1], x.new_full([], coefficients[-1])
    )


def _angle(x: Tensor) -> Tensor:
    """Pi times `x`, less the nearest multiple of pi, without the rounding error of a large product."""
    return math.pi * (x - x.round())


@_special(aten.lgamma)
def _log_gamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = torch.where(y < _SHIFT, y + _SHIFT, y)
    series = _polynomial(z**-2, [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]) / z
    value = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series
    value = torch.where(y < _SHIFT, value - math.prod((y + step for step in range(1, _SHIFT)), start=y).log(), value)
    value = torch.where(x < 0, math.log(math.pi) - _angle(x).sin().abs().log() - value, value)
    return torch.where(x.isinf(), math.inf, torch.where((x == 1) | (x == 2), 0, value))


@_special(aten.digamma)
def _digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = _polynomial(z**-2, [0, *(number / k for k, number in _BERNOULLI.items())])
    value = z.log() - 0.5 / z - series - sum((1 / (y + step) for step in range(1, _SHIFT)), 1 / y)
    return torch.where(x < 0, torch.where(x == x.round(), math.nan, value - math.pi / _angle(x).tan()), value)


def _trigamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    value = (_polynomial(z**-2, [1, *_BERNOULLI.values()]) + 0.5 / z) / z + sum((y + k) ** -2 for k in range(_SHIFT))
    return torch.where(x < 0, (math.pi / _angle(x).sin()) ** 2 - value, value)


@rewrites(aten.polygamma.default)
def _polygamma(order: int, x: Tensor) -> Any:
    if order < 2:
        return _in_f64((_digamma, _trigamma)[order], x)
    factorial = math.prod(map(float, range(1, order + 1)))  # which may be infinite
    return _in_f64(lambda y: (-1.0) ** (order + 1) * factorial * _whole_zeta(order + 1, y), x)


def _hurwitz_zeta(s: Any, q: Tensor) -> Any:
    """The sum of `(q + k) ** -s` over all `k` from 0, for a positive `q`, by the formula of Euler and Maclaurin."""
    z = q + _SHIFT
    total, term = sum((q + k) ** -s for k in range(_SHIFT)) + z ** (1 - s) / (s - 1) + z**-s / 2, s * z ** (-s - 1)
    for k, number in _BERNOULLI.items():
        total, term = total + number / math.factorial(k) * term, term * ((s + k - 1) * (s + k)) / (z * z)
    return total


def _whole_zeta(s: Any, q: Tensor) -> Any:
    """The same for any `q`, if `s` is whole. The terms below 0 are a difference of two sums over positive ones."""
    start = q - q.floor()
    below = (_hurwitz_zeta(s, 1 - start) - _hurwitz_zeta(s, 1 - q)) * (1 - 2 * (s % 2))
    value = _hurwitz_zeta(s, torch.where(q > 0, q, start)) + torch.where(q > 0, 0, below)
    return torch.where((q <= 0) & (start == 0), math.inf, value)


@rewrites(aten.special_zeta.default, aten.special_zeta.self_scalar, aten.special_zeta.other_scalar)
def _zeta(s: Any, q: Any) -> Tensor:
    result = torch.true_divide(s, q) if isinstance(s, Tensor) else q / s
    s, q = (result.new_zeros((), dtype=torch.float64) + (x.double() if isinstance(x, Tensor) else x) for x in (s, q))
    is_undefined = (s < 1) | ((q < 0) & (q != q.floor()) & (s != s.floor()))
    return torch.where(s == 1, math.inf, torch.where(is_undefined, math.nan, _whole_zeta(s, q))).to(result.dtype)


@_special(aten.special_erfcx)
def _scaled_erfc(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)`, by its asymptotic series where the factors would leave the range of f64."""
    series = _polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(8)]) / (x * math.sqrt(math.pi))
    return torch.where(x > 25, series, (x * x).exp() * x.erfc())


@_special(aten.special_log_ndtr)
def _log_normal_cdf(x: Tensor) -> Tensor:
    t = x * math.sqrt(0.5)
    return torch.where(x < -1, (_scaled_erfc(-t) / 2).log() - t * t, (-t.erfc() / 2).log1p())


@_special(aten.special_ndtri)
def _normal_quantile(p: Tensor) -> Tensor:
    """Invert the normal distribution by Newton's iteration on its logarithm, from the side on which that converges."""
    logarithm = torch.minimum(p, 1 - p).log()
    x = -(-2 * logarithm).sqrt()
    for _ in range(7):
        ratio = _scaled_erfc(-x * math.sqrt(0.5)) / 2  # of the distribution to `exp(-x * x / 2)`
        x = x - (ratio.log() - x * x / 2 - logarithm) * ratio * math.sqrt(2 * math.pi)
    return torch.where(p == 0.5, 0, torch.where(logarithm == -math.inf, math.inf, x).copysign(p - 0.5))


@_special(aten.special_spherical_bessel_j0)
def _spherical_bessel(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))


@_special(aten.erfinv)
def _inverse_erf(x: Tensor) -> Tensor:
    """Invert `erf` by Winitzki's approximation, which is within 0.2%, and then Halley's iteration."""
    size, a = x.abs(), 0.147
    logarithm = (-size).log1p() + size.log1p()
    middle = 2 / (math.pi * a) + logarithm / 2
    root = torch.where(size < 1e-3, size, ((middle**2 - logarithm / a).sqrt() - middle).sqrt())
    for _ in range(3):
        error = torch.where(size < 0.5, root.erf() - size, (1 - size) - root.erfc())
        root = root - error / (2 / math.sqrt(math.pi) * (-root * root).exp() + root * error)
    return torch.where(size == 1, math.inf, root).copysign(x)


def _bessel(order: int, scaled: bool, x: Tensor) -> Tensor:
    """The modified Bessel function of the first kind, times `exp(-|x|)` if it is scaled."""
    size, asymptotic = x.abs(), [1.0]
    for k in range(1, _ASYMPTOTIC_TERMS):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_POWER_TERMS)]
    near = _polynomial(size * size / 4, powers) * (size / 2) ** order
    far = _polynomial(1 / size, asymptotic) / (2 * math.pi * size).sqrt()
    near, far = (near * (-size).exp(), far) if scaled else (near, far * size.exp())
    value = torch.where(size < _BESSEL_LIMIT, near, far)
    return value.copysign(x) if order else value


_special(aten.i0)(functools.partial(_bessel, 0, False))
_special(aten.special_modified_bessel_i0)(functools.partial(_bessel, 0, False))
_special(aten.special_modified_bessel_i1)(functools.partial(_bessel, 1, False))
_special(aten.special_i0e)(functools.partial(_bessel, 0, True))
_special(aten.special_i1)(functools.partial(_bessel, 1, False))
_special(aten.special_i1e)(functools.partial(_bessel, 1, True))
