"""Bags of embeddings, and embeddings with a largest norm."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepwell.frontends.pytorch.rewrites.registry import aten, counting, require, rewrites, widened

_SUM, _MEAN, _MAX = range(3)


@rewrites(aten.embedding_renorm.default)
@widened
def _renorm(table: Tensor, indices: Tensor, max_norm: float, p: float) -> Tensor:
    rows = table[indices]
    norms = torch.linalg.vector_norm(rows, p, dim=-1, keepdim=True)
    return table.index_put((indices,), torch.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


@rewrites(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
@widened
def _bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    """Reduce each bag's rows. Also return the bag of each index, each bag's size, and the row of each maximum."""
    count, rows = offsets.shape[0] - has_last_offset, F.embedding(indices, table)
    require(offsets[:1] == 0, "the first offset of an embedding bag must be 0")
    require(F.pad(offsets, (0, 1), value=indices.shape[0]).diff() >= 0, "offsets must not fall, or pass the last index")
    bag = torch.searchsorted(offsets, counting(indices.shape[0], indices), right=True) - 1
    target = torch.where((indices == padding) | (bag < 0), count, bag)  # one more bag takes what belongs to none
    sizes = bag.new_zeros(count + 1).index_add(0, target, torch.ones_like(bag))[:count]
    if mode == _MAX:
        values, positions = _largest(rows, target, count + 1)
        return values[:count].clone(), bag, sizes, F.pad(indices.long(), (0, 1))[positions[:count]]
    rows = rows if weights is None else rows * weights[:, None]
    totals = rows.new_zeros(count + 1, table.shape[1]).index_add(0, target, rows)[:count]
    return totals / sizes.clamp(min=1)[:, None] if mode == _MEAN else totals.clone(), bag, sizes, sizes.clone()


def _largest(rows: Tensor, bag: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each bag's maxima and their first positions. An empty bag's positions lie past the end."""
    end = rows.shape[0]
    positions, spread = counting(end, rows), bag[:, None].expand(rows.shape)
    first = bag.new_full([count], end).scatter_reduce(0, bag, positions, "amin")
    rows = torch.where(rows.isnan() & (positions != first[bag])[:, None], -math.inf, rows)  # only a first NaN stays
    values = rows.new_zeros(count, rows.shape[1]).scatter_reduce(0, spread, rows, "amax", include_self=False)
    winners = torch.where((rows == values[bag]) | rows.isnan(), positions[:, None], end)
    return values, bag.new_full(values.shape, end).scatter_reduce(0, spread, winners, "amin")


def _for_each_index(per_bag: Tensor, bag: Tensor, indices: Tensor, padding: int) -> Tensor:
    """The row of each index's bag, or zeros if it is in none."""
    return F.pad(per_bag, (0, 0, 0, 1))[torch.where(indices == padding, -1, bag)]


@rewrites(aten._embedding_bag_backward.default)
@widened
def _bags_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag: Tensor,
    sizes: Tensor,
    winners: Tensor,
    length: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or by_frequency:
        return NotImplemented
    zeros = gradient.new_zeros(length, gradient.shape[1])
    if mode == _MAX:
        return zeros.scatter_add(0, winners, torch.where(sizes[:, None] > 0, gradient, 0))
    rows = _for_each_index(gradient / sizes.clamp(min=1)[:, None] if mode == _MEAN else gradient, bag, indices, padding)
    return zeros.index_add(0, indices, rows if weights is None else rows * weights[:, None])


@rewrites(aten._embedding_bag_per_sample_weights_backward.default)
@widened
def _bag_weights_backward(
    gradient: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bag: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return (_for_each_index(gradient, bag, indices, padding) * table[indices]).sum(1)
