"""Let a thread take each update of a scatter, where a plain scatter's threads would each read all the positions.

%y = scatter(%x, %where, %updates)        %order = sort(%where)
                                          %totals[p] = sum over k of %updates[%order[128 p + k]]
                                          %y = scatter(%x, %where, %updates, %order, %totals) {part = 128, in_place}

The stable sort puts the updates of one position side by side, in their order, and the thread of the first applies them
all. So that it does not take long if they are many, it takes whole parts of them by their totals. Positions that are
distinct need none of that.

Blocks cannot wait for a copy of the base, so such a scatter is always in place. The memory plan copies a base that is
still needed.
"""

from dataclasses import replace

from stepwell.graph.many_blocks.merge_sorts import by_merging
from stepwell.graph.many_blocks.parts import IDLE, longest, totals_of_parts
from stepwell.graph.many_blocks.radix_order import radix_order, radix_pays
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Tensor
from stepwell.ir.loops.function import (
    DISTINCT,
    IN_PLACE,
    PART,
    SORT,
    Function,
    Node,
    Opaque,
    View,
    as_scatter,
    copy_of,
    elementwise,
)
from stepwell.ir.loops.poly import Shape

FEW_UPDATES = 32  # of a line: one thread applies them sooner than a sort is launched
PART_LENGTH = 128  # updates, or totals of the level below, in a total
LEAST_PARTS = 4  # fewer do not pay for the launch that totals them
MOST_LEVELS = 2  # of totals. A thread then takes at most 2**31 / 128**2 of the largest.


def order_scatters(function: Function, threads: int) -> None:
    nodes: list[Node] = []
    for node in function.nodes:
        scatter = as_scatter(node)
        nodes += _spread(scatter, threads) if scatter and _is_slow(scatter, threads) else [node]
    function.nodes = nodes


def _is_slow(scatter: Opaque, threads: int) -> bool:
    """Whether a scatter has many updates in a line, and too few lines to fill the device with a thread for each."""
    base, where, _, *order = scatter.operands
    lines = poly.interval(base.shape[0] * base.shape[2])[0]
    is_empty = 0 in (*base.shape, *where.shape)
    return longest(where.shape[1]) > FEW_UPDATES and IDLE * lines <= threads and not order and not is_empty


def _spread(scatter: Opaque, threads: int) -> list[Node]:
    """The operations that compute a scatter with a thread for each update."""
    base, where, updates = scatter.operands
    nodes: list[Node] = []
    if base.tensor in (where.tensor, updates.tensor):  # the kernel would take the two as one operand
        nodes.append(copy_of(base, scatter.location))
        base = View(nodes[-1].results[0], base.shape)
    operands, attributes = [base, where, updates], scatter.attributes | {IN_PLACE: True}
    if DISTINCT not in attributes:
        nodes += _sorted(scatter, threads)
        order = View(nodes[-1].results[0], where.shape)
        levels = _levels_of_totals(scatter, order)
        nodes += levels
        operands += [order, *(View(level.results[0], level.results[0].shape) for level in levels)]
        attributes |= {PART: PART_LENGTH} if levels else {}
    return [*nodes, replace(scatter, operands=tuple(operands), attributes=attributes)]


def _sorted(scatter: Opaque, threads: int) -> list[Node]:
    """The operations that sort a scatter's positions, in whichever way is less work. The last gives the order."""
    base, where, _ = scatter.operands
    nodes: list[Node] = []
    if where.tensor.type != "i64":
        wide = expr.apply("arith.extsi", where.at(poly.counters(3)), type="i64")
        nodes.append(elementwise(where.shape, wide, scatter.location))
        where = View(nodes[-1].results[0], where.shape)
    if radix_pays(where.shape[1], base.shape[1]):
        return nodes + radix_order(where, base.shape[1], threads, scatter.location)
    return nodes + by_merging(Opaque(SORT, (where,), (Tensor("i64", where.shape),), location=scatter.location))


def _levels_of_totals(scatter: Opaque, order: View) -> list[Node]:
    """The totals of each part of the sorted updates, and then those of each part of those, as far as that pays."""
    base, _, updates = scatter.operands

    def sorted_update(index: Shape) -> Expr:
        step = order.at([0 if size == 1 else position for position, size in zip(index, order.shape)])
        return updates.at([index[0], expr.apply("arith.index_cast", step, type="index"), index[2]])

    shape: Shape = (base.shape[0], order.shape[1], base.shape[2] if order.shape[2] == 1 else order.shape[2])
    levels: list[Node] = []
    while len(levels) < MOST_LEVELS and longest(shape[1]) >= LEAST_PARTS * PART_LENGTH:
        term = View(levels[-1].results[0], shape).at if levels else sorted_update
        if not (totals := totals_of_parts(scatter, shape, term, PART_LENGTH)):
            break
        levels.append(totals)
        shape = totals.results[0].shape
    return levels
