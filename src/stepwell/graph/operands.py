"""Copy a contraction's operands into the forms that other passes need."""

from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, Load
from stepwell.ir.loops.function import Generic, View, elementwise


def with_dim_last(load: Load, dim: int, location: Any, multiple: int = 1) -> tuple[Generic, Load]:
    """Return a copy of a load's tensor with `dim` innermost, and the load of that copy.

    The dimension is filled with zeros up to a multiple of `multiple`.
    """
    order = [*(other for other in range(len(load.shape)) if other != dim), dim]
    shape = [*(load.shape[other] for other in order[:-1]), poly.ceil_div(load.shape[dim], multiple) * multiple]
    source = View(load.tensor, load.shape).at([poly.loop(order.index(other)).poly for other in range(len(order))])
    copy = elementwise(shape, source.with_padding([dim] * (shape[-1] != load.shape[dim])), location)
    moved = Load(copy.results[0], copy.shape, tuple(load.index[other] for other in order), load.padding, load.args)
    return copy, moved.with_padding(order.index(padded) for padded in load.padded_dims)


def mapped(load: Load, change: Callable[[Load], Expr], location: Any) -> tuple[Generic, Load]:
    """Return the operation that applies `change` to all of a load's tensor, and the same load of its result.

    The padding keeps its value.
    """
    copy = elementwise(load.shape, change(View(load.tensor, load.shape).at(poly.counters(len(load.shape)))), location)
    fill = load.padding.fill if load.padding else None
    moved = Load(copy.results[0], load.shape, load.index, None, load.args)
    return copy, moved.with_padding(
        load.padded_dims, expr.const(fill.value, moved.type) if isinstance(fill, Const) else None
    )
