"""Find the inputs that a graph of `torch.compile` may update where they lie.

Its graphs are functional: each returns the new value of an input that the model changes, and PyTorch then copies that
into the input. Given the input itself as that value, the copy only counts a new version.
"""

from collections import Counter
from typing import Any

from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.fx import Graph, Node

from stepwell.frontends.pytorch import nodes


def updated_inputs(graph: Graph) -> dict[Node, Node]:
    """The input of each new value, unless another result is a view of either."""
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    end: Any = graph.output_node()
    owners = Counter(nodes.storage_owner(result) for result in end.args[0] if isinstance(result, Node))
    return {
        new: old
        for new, what in zip(end.args[0], end.meta.get("desc", ()))
        if isinstance(what, InputMutationAOTOutput)
        and (old := inputs.get(what.mutated_input))
        and (owners[new], owners[old]) == (1, 0)
    }
