"""Put a producer in its consumer's kernel, where the tensor between them is too large for the cache.

A product goes with the pool or the depthwise convolution that reads it, and Winograd's transforms with their product.
"""

from typing import TypeAlias

from stepwell.graph.choices import PIPELINE, Choices
from stepwell.ir.analysis.pipelines import FedWindow, transformed_rows
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor, bytes_of
from stepwell.ir.loops.function import Function, Node, Opaque
from stepwell.ir.loops.nest import Nest

Group: TypeAlias = list[Nest | Opaque]
LEAST_ROWS = 24  # of Winograd's tiles. They are then all that threads can share.


def fuse_producers(function: Function, groups: list[Group], budget: int, choices: Choices) -> list[Group]:
    """`budget` is how many bytes a thread can keep in its cache. A fused group runs where its last part did."""
    users, returned = function.users(), function.returned()
    nested = [nests for group in groups if len(nests := [n for n in group if isinstance(n, Nest)]) == len(group)]
    owners: dict[Node, list[Nest]] = {node: nests for nests in nested for nest in nests for node in nest.sources}

    def only_reader(nests: list[Nest]) -> list[Nest]:
        """The one group that reads what a group makes, or nothing if there is none or it is needed elsewhere."""
        made = [store.tensor for nest in nests for store in nest.stores]
        readers = {id(owners.get(node)): owners.get(node, []) for tensor in made for node in users[tensor]}
        readers.pop(id(nests), None)
        return next(iter(readers.values())) if len(readers) == 1 and returned.isdisjoint(made) else []

    def candidate(first: list[Nest]) -> tuple[list[Nest], Nest, bool] | None:
        """The nests to fuse, the one that names the choice, and whether it pays; or None if nothing can be fused."""
        second = only_reader(first) if len(first) > 1 or first[0].update else []
        if fed := FedWindow.of([*first, *second]) if second else None:
            return [*first, *second], fed.window, _pays(fed.load.tensor, budget)
        if (
            len(second) == 1
            and (third := only_reader(second))
            and (rows := transformed_rows([*first, *second, *third]))
        ):
            own = first[-1].stores[0].tensor
            weights = sum(poly.estimate(bytes_of(load.tensor)) for load in second[0].loads if load.tensor is not own)
            return [*first, *second, *third], second[0], _pays(own, budget, weights, poly.estimate(rows))
        return None

    fused: dict[Nest | Opaque, list[Nest]] = {}
    for first in nested:
        if first[0] not in fused and (found := candidate(first)):
            nests, named, pays = found
            is_free = fused.keys().isdisjoint(nests)
            if is_free and choices.choose(PIPELINE, named.sources[0], int(pays), [0, 1]):
                fused |= dict.fromkeys(nests, nests)
    return [list(fused[g[-1]]) if g[-1] in fused else g for g in groups if fused.get(g[-1], g)[-1] is g[-1]]


def _pays(between: Tensor, budget: int, weights: int = 0, rows: int = LEAST_ROWS) -> bool:
    """Whether two threads' caches could not hold a tensor. Any `weights` are read again for each of some `rows`."""
    return poly.estimate(bytes_of(between)) > 2 * budget and weights <= budget and rows >= LEAST_ROWS
