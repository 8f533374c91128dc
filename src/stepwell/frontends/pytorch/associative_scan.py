"""Express `associative_scan` in slices and calls of its combining function, before PyTorch differentiates it.

The Mamba models of transformers hand this operator over on a GPU. On the CPU they expand it themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    guard_bool,
    optimization_hint,
    statically_known_true,
)

MOST_STEPS_FOR_A_BOUND = 16  # a larger bound on a length says little about the lengths that will come


def expand_associative_scans(module: GraphModule) -> None:
    """Make the scans in a graph that Dynamo captured, and in its branches and loops, call `_scan` instead."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            scans = part.graph.find_nodes(op="call_function", target=associative_scan_op)
            expandable = [scan for scan in scans if not _has_length_from_data(scan)]
            for scan in expandable:
                scan.target = _scan
            if expandable:
                part.recompile()


def _has_length_from_data(scan: Node) -> bool:
    """Whether nothing bounds a scan's length while it is traced, so that its steps cannot be counted."""
    return bool(free_unbacked_symbols(scan.meta["example_value"][0].shape[0]))


def _scan(combine: Callable[..., Any], sequences: Sequence[Tensor], captured: Sequence[Any]) -> Sequence[Tensor]:
    """Scan along the first dimension. `combine` takes an earlier and a later element of each, and then `captured`."""

    def combine_all(*operands: Tensor) -> Sequence[Tensor]:
        if statically_known_true(operands[0].shape[0] == 0):  # `vmap` fails on an empty batch of scalars
            return operands[: len(sequences)]
        combined: Sequence[Tensor] = torch.vmap(lambda *elements: tuple(combine(*elements, *captured)))(*operands)
        return combined

    if isinstance(sequences[0].shape[0], int):
        totals = generic_associative_scan(combine_all, sequences)
    else:
        totals = _scan_by_doubling(combine_all, sequences)
    # Dynamo traced results that have the inputs' strides, and are no aliases of them.
    return tuple(torch.empty_like(sequence).copy_(total) for sequence, total in zip(sequences, totals))


def _scan_by_doubling(combine_all: Callable[..., Sequence[Tensor]], sequences: Sequence[Tensor]) -> Sequence[Tensor]:
    """Scan an open length with n log n work: each step combines every total with the one twice as far back as before.

    PyTorch's own expansion takes linear work, but asks of each half of the length whether it is odd, and so fixes it.
    Where a total is complete, the first two elements are combined instead and the result is dropped. Any other
    stand-in might overflow, and then spoil the gradient.
    """
    length, totals = sequences[0].shape[0], sequences
    positions = torch.arange(length, device=sequences[0].device)
    for step in range(_steps_for(length)):
        distance = 2**step
        masks = [(positions >= distance).reshape(-1, *[1] * (x.ndim - 1)) for x in sequences]
        earlier = [torch.cat([x[:1].expand(distance, *x.shape[1:]), t])[:length] for x, t in zip(sequences, totals)]
        later = [torch.where(mask, total, x[1]) for mask, total, x in zip(masks, totals, sequences)]
        totals = list(map(torch.where, masks, combine_all(*earlier, *later), totals))
    return totals


def _steps_for(length: Any) -> int:
    """How many doublings reach an open length. If it has no bound, the graph gets a guard that gives it one."""
    for steps in range(1, MOST_STEPS_FOR_A_BOUND + 1):
        if statically_known_true(length <= 2**steps):
            return steps
    steps = 4
    while 2**steps < optimization_hint(length):
        steps += 2  # so that growing lengths stay within Dynamo's limit of eight graphs
    guard_bool(length <= 2**steps)
    return steps
