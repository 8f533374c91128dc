"""Express `associative_scan` in slices and calls of its combining function, before PyTorch differentiates it.

The Mamba models of transformers hand this operator over on a GPU. On the CPU they expand it themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch.fx import GraphModule


def expand_associative_scans(module: GraphModule) -> None:
    """Make every scan in a graph that Dynamo captured, and in its branches and loops, call `_scan` instead."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=associative_scan_op):
                node.target = _scan
                part.recompile()


def _scan(combine: Callable[..., Any], sequences: Sequence[Tensor], captured: Sequence[Any]) -> Sequence[Tensor]:
    """Scan along the first dimension. `combine` takes an earlier and a later element of each, and then `captured`."""
    combine_all = torch.vmap(lambda *elements: tuple(combine(*elements, *captured)))
    if isinstance(sequences[0].shape[0], int):
        totals = generic_associative_scan(combine_all, sequences)
    else:
        totals = _scan_by_doubling(combine_all, sequences)
    return tuple(total.clone() for total in totals)  # a scan of one element must not be an alias of its input


def _scan_by_doubling(combine_all: Callable[..., Sequence[Tensor]], totals: Sequence[Tensor]) -> Sequence[Tensor]:
    """Scan an open length with n log n work, in as many steps as it takes to double 1 up to the length.

    PyTorch's own expansion takes linear work, but asks of each half of the length whether it is odd, and so fixes it.
    """
    distance = 1
    while distance < totals[0].shape[0]:
        combined = combine_all(*(total[:-distance] for total in totals), *(total[distance:] for total in totals))
        totals = [torch.cat([total[:distance], rest]) for total, rest in zip(totals, combined)]
        distance *= 2
    return totals
