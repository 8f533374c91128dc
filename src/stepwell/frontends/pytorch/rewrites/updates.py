"""Copies of views, and writes through them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepwell.frontends.pytorch.nodes import memory_order
from stepwell.frontends.pytorch.rewrites.registry import aten, counting, like, rewrites


@rewrites(aten.as_strided_copy.default)
def _as_strided_copy(x: Tensor, *view: Any) -> Tensor:
    return x.as_strided(*view).clone(memory_format=torch.contiguous_format)


@rewrites(aten.unbind_copy.int)
def _unbind_copy(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, number).clone(memory_format=torch.contiguous_format) for number in range(x.shape[dim])]


@rewrites(aten.split_with_sizes.default)
def _split(x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    """Split a tensor into slices. PyTorch's rule uses `as_strided`, whose bounds cannot be proved for open lengths."""
    torch._check(sum(lengths) == x.shape[dim], lambda: f"split lengths {lengths} do not add up to {x.shape[dim]}")
    return [x.narrow(dim, start, length) for start, length in zip(itertools.accumulate(lengths, initial=0), lengths)]


@rewrites(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Any:
    order, first = memory_order(x), 0 if offset is None else offset - x.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if order is None or not statically_known_true((first >= 0) & (last < x.numel())):
        return NotImplemented
    positions = counting(x.numel(), x).as_strided(shape, strides, first)
    updated = _put(x.permute(order), positions, source.to(x.dtype))
    return like(x, updated.permute([order.index(dim) for dim in range(x.ndim)]))


@rewrites(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    positions = counting(x.numel(), x).view(x.shape).diagonal(offset, dim1, dim2)
    return _put(x, positions, source.to(x.dtype))


@rewrites(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    shape = [-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    return x.scatter_reduce(
        dim, index.long().reshape(shape).expand(source.shape), source, how, include_self=include_self
    )


def _without_wrapping(operator: Any) -> None:
    """Register a rewrite of an operator that makes a negative index fail.

    PyTorch decomposes the operator into `index_put`, where such an index would count from the end.
    """

    @rewrites(operator)
    def rewrite(x: Tensor, dim: int, index: Tensor, source: Tensor, **options: Any) -> Any:
        beyond = x.shape[dim] if x.ndim else 1
        return decomposition_table[operator](x, dim, torch.where(index < 0, beyond, index.long()), source, **options)


_without_wrapping(aten.index_add.default)
_without_wrapping(aten.index_copy.default)


@rewrites(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    updated = x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)
    return aten.copy(x, updated)  # type: ignore[no-any-return]
