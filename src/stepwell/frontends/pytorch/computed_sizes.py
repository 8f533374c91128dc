"""Sizes that compiled code cannot work out exactly, such as `int(0.7 * n)`. Python does, as it would in the model."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
from torch.fx import Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from stepwell.errors import InputError
from stepwell.frontends.pytorch import nodes, symbolic
from stepwell.frontends.pytorch.support import does_work

_LARGEST = 2**62  # compiled sizes have 64 bits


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
    """The symbols that a function takes after `symbols`, for the sizes in its nodes and its translated conditions."""

    def __init__(self, symbols: Iterable[Any], body: Iterable[Node], conditions: Iterable[Any] = ()) -> None:
        self._symbols = list(symbols)
        self.ranges: dict[Any, tuple[float, float]] = {}
        for value in filter(symbolic.is_translatable, {v.node.expr: v for v in _numbers_in(body)}.values()):
            for leaf in _computed_leaves(symbolic.translate(value)):
                self.ranges[leaf] = (0 if value.node.shape_env.bound_sympy(leaf).lower >= 0 else -math.inf, math.inf)
        for condition in conditions:
            for leaf in _computed_leaves(condition):
                self.ranges.setdefault(leaf, (-math.inf, math.inf))
        self._remembered = functools.lru_cache(self._compute)

    def extend(self, values: Sequence[int]) -> tuple[int, ...]:
        """The values of the symbols, followed by the sizes that are computed from them."""
        return (*values, *self._remembered(*values)) if self.ranges else tuple(values)

    def _compute(self, *values: int) -> list[int]:
        known, sizes = dict(zip(self._symbols, values)), []
        for expr, (low, _) in self.ranges.items():
            try:
                sizes.append(sympy_interp(PythonReferenceAnalysis, known, expr))
                if not max(low, -_LARGEST) <= sizes[-1] <= _LARGEST:
                    raise OverflowError(f"{sizes[-1]} is out of range")
            except (ArithmeticError, TypeError, ValueError) as error:
                raise InputError(f"the size {expr} cannot be computed for {known}: {error}") from None
        return sizes
