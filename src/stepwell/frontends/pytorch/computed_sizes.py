"""Find the sizes that compiled code cannot work out exactly, such as `int(0.7 * n)`. Python computes them instead."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sympy
from torch.fx import Node

from stepwell.frontends.pytorch import nodes, symbolic
from stepwell.frontends.pytorch.formulas import formula_of
from stepwell.frontends.pytorch.support import does_work
from stepwell.runtime.formula import ComputedSize


def _computed_leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, symbolic.Call):
        for arg in tree.args:
            yield from _computed_leaves(arg)
    elif isinstance(tree, sympy.Expr) and not tree.is_Symbol:
        yield tree


def _numbers_in(body: Iterable[Node]) -> Iterator[Any]:
    for node in body:
        yield from nodes.symbolic_values(node)
        for graph in nodes.regions(node):
            yield from _numbers_in(filter(does_work, graph.nodes))


class ComputedSizes:
    """The sizes in some nodes and conditions that Python must compute. A function takes them after its `symbols`."""

    def __init__(self, symbols: Collection[Any], body: Iterable[Node], conditions: Iterable[Any] = ()) -> None:
        self.ranges: dict[Any, tuple[float, float]] = {}
        for value in filter(symbolic.is_translatable, {v.node.expr: v for v in _numbers_in(body)}.values()):
            for leaf in _computed_leaves(symbolic.translate(value)):
                self.ranges[leaf] = (0 if value.node.shape_env.bound_sympy(leaf).lower >= 0 else -math.inf, math.inf)
        for condition in conditions:
            for leaf in _computed_leaves(condition):
                self.ranges.setdefault(leaf, (-math.inf, math.inf))
        self.sizes = tuple(
            ComputedSize(str(expr), formula_of(expr, list(symbols)), signed=low < 0)
            for expr, (low, _) in self.ranges.items()
        )
