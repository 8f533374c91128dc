"""Recognise nests that can run line by line in one kernel, so that what passes between them stays in the cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Load
from stepwell.ir.loops.nest import Nest, reads_own_rows
from stepwell.ir.loops.poly import Size


class Slide(NamedTuple):
    """Along one dimension, result `n` of a window reads the `reach` elements from `n * stride + start`."""

    start: int
    stride: int
    reach: int


@dataclass(frozen=True)
class FedWindow:
    """A product whose result only a pool or a depthwise convolution reads.

    The parallel loops of both are some over images, and then those over lines, pixels and channels.
    """

    product: Nest
    window: Nest
    load: Load  # by which the window reads the product
    down: Slide
    across: Slide

    @classmethod
    def of(cls, nests: Sequence[Nest]) -> Self | None:
        if len(nests) != 2 or not _is_tiled_product(product := nests[0]):
            return None
        window, (store, *others) = nests[1], product.stores
        loads = [load for load in window.loads if load.tensor is store.tensor]
        if others or len(loads) != 1 or len(window.update) != 1 or window.outer_level or window.parallel < 3:
            return None
        (load,), parallel = loads, poly.counters(window.parallel)
        if load not in expr.loads(window.update) or load in expr.loads([*window.values, *window.init]) or load.args:
            return None
        if (*load.index[:-3], load.index[-1]) != (*parallel[:-3], parallel[-1]) or load.shape != product.shape:
            return None
        if (*load.shape[:-3], load.shape[-1]) != (*window.shape[:-3], window.shape[-1]):
            return None
        sizes = (*product.sizes[len(parallel) - 3 :], *window.sizes[len(parallel) - 3 :])
        if not all(isinstance(size, int) and size > 0 for size in sizes):
            return None
        if store.offset != poly.linearize(parallel, load.shape) or load.type != "f32":
            return None
        down, across = (_slide(load, window, window.parallel - back) for back in (3, 2))
        is_filled = not load.padding or isinstance(load.padding.fill, Const)
        return cls(product, window, load, down, across) if down and across and is_filled else None


def _is_tiled_product(nest: Nest) -> bool:
    """Whether a nest multiplies by a matrix that all of its rows share."""
    operands = idioms.factors(nest.update) if nest.parallel and not nest.reduces_along_memory else ()
    column = poly.loop(nest.parallel - 1)
    return sum(column in load.loops for load in operands) == 1 and not any(load.args for load in operands)


def _slide(load: Load, window: Nest, dim: int) -> Slide | None:
    index, loop = load.index[dim], poly.loop(dim)
    start, stride = poly.split_constant(index)[0], poly.coefficient(index, loop)
    if not isinstance(start, int) or not isinstance(stride, int) or stride < 1 or start > 0:
        return None
    taps = poly.substitute(index, {loop: 0}) - start
    bounds = poly.extent(taps, window.sizes)
    if not bounds or bounds[0] != 0 or any(other.number < window.parallel for other in poly.loops_in(taps)):
        return None
    return Slide(start, stride, poly.estimate(bounds[1]) + 1)


def transformed_rows(nests: Sequence[Nest]) -> Size | None:
    """The rows that Winograd's transforms share with the one product between them, or None for any other nests."""
    products = [nest for nest in nests if nest.update]
    if len(products) != 1 or not _is_tiled_product(products[0]) or nests[0].update or not nests[0].table_loop:
        return None
    rows = poly.product(nests[0].sizes[: nests[0].table_loop])
    split = products[0].with_boundary(rows)
    return rows if split and split[0].parallel - split[1] >= 2 and reads_own_rows(nests, rows) else None
