"""Our own decompositions, for operators that PyTorch has none for. They run after functionalization: no mutation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
REWRITES: dict[Any, Callable[..., Any]] = {}


def _rewrites(operator: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: REWRITES.setdefault(operator, function)


@_rewrites(aten.addbmm.default)
def _addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@_rewrites(aten.angle.default)
def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@_rewrites(aten.as_strided_copy.default)
def _as_strided_copy(x: Tensor, *view: Any) -> Tensor:
    return x.as_strided(*view).clone(memory_format=torch.contiguous_format)


@_rewrites(aten.unbind_copy.int)
def _unbind_copy(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, number).clone(memory_format=torch.contiguous_format) for number in range(x.shape[dim])]


@_rewrites(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    positions = torch.arange(x.numel(), device=x.device).view(x.shape).diagonal(offset, dim1, dim2)
    return _put(x, positions, source.to(x.dtype))


@_rewrites(aten.fmax.default)
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a > b), a, b)


@_rewrites(aten.fmin.default)
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b.isnan() | (a < b), a, b)


@_rewrites(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    shape = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    return x.scatter_reduce(
        dim, index.long().reshape(shape).expand(source.shape), source, how, include_self=include_self
    )


@_rewrites(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    updated = x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)
    return aten.copy(x, updated)  # type: ignore[no-any-return]
