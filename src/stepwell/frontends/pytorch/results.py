"""The structure that a model returns, with the numbers and Nones that are in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from stepwell.frontends.pytorch import nodes
from stepwell.frontends.pytorch.arguments import children
from stepwell.frontends.pytorch.formulas import formula_of
from stepwell.runtime.structure import Constant, Number, Part, assemble, describe

Assemble = Callable[[list[Any], Sequence[int]], Any]


def describe_results(
    values: Sequence[Any], numbers: Mapping[int, int], structure: Any, sizes: Sequence[Any]
) -> tuple[Part, Assemble | None]:
    """Describe the structure that a model returns, from its traced leaves.

    `numbers` gives the output that each tensor among the leaves is. The second result is a function that builds the
    model's own classes, or None if the model returns just one leaf.
    """
    leaves: list[Part] = []

    def leaf(value: Any, path: Any) -> Part:
        if isinstance(value, torch.Tensor):
            leaves.append(numbers[len(leaves)])
        elif isinstance(value, nodes.SYMBOLIC):
            leaves.append(Number([value.node.pytype.__name__, formula_of(value.node.expr, sizes)]))
        else:
            leaves.append(Constant(value))
        return leaves[-1]

    def own(outputs: list[Any], sizes: Sequence[int]) -> Any:
        return pytree.tree_unflatten([assemble(part, outputs, sizes) for part in leaves], structure)

    results = describe(pytree.tree_unflatten(values, structure), children, leaf)
    return results, None if structure.is_leaf() else own
