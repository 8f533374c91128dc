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
    latest: dict[object, int] = {}  # by input: the number of the last run of its products
    for group in groups:
        item = group[0]
        projection = Projection.of(item) if len(group) == 1 and isinstance(item, Nest) else None
        if not projection or (isinstance(projection.rows, int) and projection.rows != 1):
            runs.append([group])
            continue
        earlier = latest.get(projection.kind, len(runs))
        run = runs[earlier] if earlier < len(runs) and len(runs[earlier]) < MOST_PRODUCTS else []
        between = [other for each in runs[earlier + 1 :] for other in each]
        if run and not _depends([group], between) and all(map(_made, between)):  # nothing moves in front of a check
            run.append(group)
            continue
        if run and not _depends(between, run):  # the earlier ones can wait
            runs[earlier] = []
            runs.append([*run, group])
        else:
            runs.append([group])
        latest[projection.kind] = len(runs) - 1
    return [group for run in runs for group in _merged(run)]


def _made(group: Group) -> list[Tensor]:
    return [
        t for item in group for t in (item.results if isinstance(item, Opaque) else (s.tensor for s in item.stores))
    ]


def _depends(later: Sequence[Group], earlier: Sequence[Group]) -> bool:
    made = {tensor for group in earlier for tensor in _made(group)}
    items = (item for group in later for item in group)
    return any(not made.isdisjoint(i.inputs if isinstance(i, Opaque) else (e.tensor for e in i.loads)) for i in items)


def _merged(run: list[Group]) -> list[Group]:
    items = [item for group in run for item in group]
    return [items] if len(run) > 1 and chains_of(items) else run
