"""Elementwise operators, products and distances."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, rewrites, widened


@rewrites(aten.angle.default)
def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@rewrites(aten.polar.default)
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(size * angle.cos(), size * angle.sin())


@rewrites(aten.fmax.default)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@rewrites(aten.fmin.default)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@rewrites(aten.lcm.default)
def _lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = torch.gcd(a, b)
    wide = torch.promote_types(divisor.dtype, torch.int32)  # as C does before it multiplies
    return (a.to(wide) // torch.where(divisor == 0, 1, divisor) * b).abs().to(divisor.dtype)


@rewrites(aten.ldexp.Tensor)
def _ldexp(x: Tensor, n: Tensor) -> Any:
    if x.is_complex() or n.is_complex():
        return NotImplemented
    if n.is_floating_point() or not x.is_floating_point():
        return x * 2.0**n
    # In three factors, since a finite result may need a power of two that is not finite itself.
    n = n.long().clamp(-2200, 2200)
    third = (n // 3).double().exp2()
    return (x.double() * third * third * (n - n // 3 * 2).double().exp2()).to(x.dtype)


@rewrites(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@rewrites(aten._trilinear.default)
@widened
def _trilinear(a: Tensor, b: Tensor, c: Tensor, *dims: Sequence[int]) -> Tensor:
    """Sum the product of three tensors. `dims` lists the dimensions that each lacks, and then those that are summed."""
    rank = a.ndim + len(dims[0])
    *lacking, summed = ({dim % rank for dim in some} for some in dims[:4])
    a, b, c = (
        x[tuple(None if dim in new else slice(None) for dim in range(rank))] for x, new in zip((a, b, c), lacking)
    )
    product = a * b * c
    return (product.sum(sorted(summed)) if summed else product).to(a.dtype).contiguous()


def _length(differences: Tensor, p: float) -> Tensor:
    if differences.shape[-1] == 0:
        return differences.sum(-1)
    return torch.linalg.vector_norm(differences, p, dim=-1).contiguous()  # type: ignore[no-any-return]


def _length_backward(gradient: Tensor, differences: Tensor, p: float, length: Tensor) -> Tensor:
    gradient, length = gradient[..., None], length[..., None]
    if p == 0:
        return torch.zeros_like(differences)
    slope = differences.abs() == length if p == math.inf else (differences.abs() / length) ** (p - 1)
    return torch.where(differences == 0, 0, differences.sign() * slope * gradient)


@rewrites(aten._cdist_forward.default)
@widened
def _cdist(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    return _length(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@rewrites(aten._cdist_backward.default)
@widened
def _cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return _length_backward(gradient, a.unsqueeze(-2) - b.unsqueeze(-3), p, distances).sum(-2).contiguous()


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device).unbind()


@rewrites(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = _pairs(x)
    return _length(x[first] - x[second], p)


@rewrites(aten._pdist_backward.default)
def _pdist_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = _pairs(x)
    pulls = _length_backward(gradient, x[first] - x[second], p, distances)
    return x.new_zeros(x.shape).index_add(0, first, pulls).index_add(0, second, -pulls)
