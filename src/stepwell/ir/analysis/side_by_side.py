"""Recognise several products of one row with different weights, which one kernel can compute side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.function import Opaque
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size


@dataclass(frozen=True)
class Projection:
    """A product of rows with a weight that is packed in panels."""

    nest: Nest
    rows: Size
    width: int  # of a panel
    kind: tuple[object, ...]  # equal for products of the same input that one schedule suits

    @classmethod
    def of(cls, nest: Nest) -> Self | None:
        operands, column = idioms.factors(nest.update), poly.loop(max(nest.parallel - 1, 0))
        left = next((load for load in operands if column not in load.loops), None)
        right = next((load for load in operands if idioms.panel_of(load, column)), None)
        if not nest.parallel or not left or not right or right.args or idioms.sliding_loops(left, nest.parallel):
            return None
        if any(loop.number < column.number for loop in right.loops):  # a batch of weights
            return None
        rows, term = poly.product(nest.sizes[: column.number]), idioms.reduced_term(nest.update)
        assert isinstance(term, expr.Apply)
        multiplication = term.name, term.attributes, [arg.type for arg in term.args], bool(nest.outer_level)
        depth, width = poly.product(nest.sizes[nest.parallel :]), idioms.panel_of(right, column) or 1
        return cls(nest, rows, width, (left.tensor, rows, depth, repr(multiplication)))


def chains_of(items: Sequence[Nest | Opaque]) -> list[list[Projection]] | None:
    """Some nests as chains that are independent of each other, or None unless all are projections of the same one row.

    Within a chain they have the same columns and panels, and each reads an earlier one's result only in its own column.
    """
    projections = [
        each for item in items if isinstance(item, Nest) and (each := Projection.of(item)) and each.rows == 1
    ]
    if len(items) < 2 or len(projections) < len(items) or len({each.kind for each in projections}) > 1:
        return None
    chains: list[list[Projection]] = []
    for each in projections:
        sources = [chain for chain in chains if any(_reads(each.nest, earlier.nest) for earlier in chain)]
        if not sources:
            chains.append([each])
        elif len(sources) == 1 and all(_stays_in_column(each, earlier) for earlier in sources[0]):
            sources[0].append(each)
        else:
            return None
    return chains


def _reads(nest: Nest, earlier: Nest) -> bool:
    return any(load.tensor is store.tensor for load in nest.loads for store in earlier.stores)


def _stays_in_column(later: Projection, earlier: Projection) -> bool:
    offsets = {store.tensor: store.offset for store in earlier.nest.stores}
    reads = [load for load in later.nest.loads if load.tensor in offsets]
    own, other = ((each.width, each.nest.sizes[: each.nest.parallel]) for each in (later, earlier))
    return own == other and all(load.offset == offsets[load.tensor] and not load.padding for load in reads)
