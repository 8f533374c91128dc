"""Find the inputs that a graph of `torch.compile` may update where they lie.

Its graphs are functional: each returns the new value of an input that the model changes, and PyTorch then copies that
into the input. Given the input itself as that value, the copy only counts a new version.
"""

from typing import Any

from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext
from torch.fx import Graph, Node

from stepwell.frontends.pytorch import nodes


def updated_inputs(graph: Graph) -> dict[Node, Node]:
    """Map each result that is the new value of an input to that input, where it may be written over it.

    It may not if another result, which must not show the update, is a view of either.
    """
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    end: Any = graph.output_node()
    results = [pair for pair in zip(end.args[0], end.meta.get("desc", ())) if isinstance(pair[0], Node)]
    owners = [nodes.storage_owner(result) for result, what in results if not _is_view_of_an_input(what)]
    read = {nodes.storage_owner(result) for result, _ in results}
    return {
        new: old
        for new, what in results
        if isinstance(what, InputMutationAOTOutput)
        and (old := inputs.get(what.mutated_input))
        and owners.count(nodes.storage_owner(new)) == 1
        and old not in read
    }


def _is_view_of_an_input(what: Any) -> bool:
    """Whether a result is an input or a view of one in the model itself. PyTorch then makes it anew from that input."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    if metadata is None or not isinstance(what, PlainAOTOutput):
        return False
    return metadata.output_info[what.idx].output_type in (OutputType.is_input, OutputType.alias_of_input)
