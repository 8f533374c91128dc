"""Bring together the products that share an input, and make one kernel of them where that input is a single row.

A step of decoding has its queries, keys and values projected by one launch, so that threads end together. A gated
layer's two products are one too: the second one's epilogue reads the columns of the first that it has just computed.
The weights stay apart, so each keeps its own type.
"""

from collections.abc import Sequence
from typing import TypeAlias

from stepwell.ir.analysis.side_by_side import Projection, chains_of
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import Opaque
from stepwell.ir.loops.nest import Nest

Group: TypeAlias = list[Nest | Opaque]
MOST_PRODUCTS = 4  # in one kernel, which bounds the time to compile it


def merge_products(groups: Sequence[Group]) -> list[Group]:
    """Products of many rows stay as they are. Those of an open number become neighbours, for `add_versions`."""
    runs: list[list[Group]] = []
    made_by: dict[Tensor, int] = {}  # the number of the run
    first_of: dict[object, int] = {}  # by input: the latest run that starts with a product of it
    barrier = 0  # a check or a measurement may give sizes their meaning, so nothing moves in front of one
    for group in groups:
        item, place = group[0], len(runs)
        projection = Projection.of(item) if len(group) == 1 and isinstance(item, Nest) else None
        if projection and (projection.rows == 1 or not isinstance(projection.rows, int)):
            earlier = first_of.get(projection.kind, -1)
            is_ready = all(made_by.get(load.tensor, -1) <= earlier for load in projection.nest.loads)
            if is_ready and earlier >= barrier and len(runs[earlier]) < MOST_PRODUCTS:
                place = earlier
            first_of[projection.kind] = place
        if place == len(runs):
            runs.append([])
        runs[place].append(group)
        barrier = len(runs) if isinstance(item, Opaque) and not item.results else barrier
        for member in group:
            made = member.results if isinstance(member, Opaque) else [store.tensor for store in member.stores]
            made_by.update(dict.fromkeys(made, place))
    return [group for run in runs for group in _merged(run)]


def _merged(run: list[Group]) -> list[Group]:
    items = [item for group in run for item in group]
    return [items] if len(run) > 1 and chains_of(items) else run
