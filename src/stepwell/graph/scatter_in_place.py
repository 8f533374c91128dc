"""Let a scatter write over its operand, and order the kernels so that nothing reads that operand afterwards.

That is how a loop fills a table row by row, and how a step of decoding adds a row to its caller's key-value cache.
`lowering/memory/sharing.py` checks each such write again, and has the operand copied if it is still needed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from stepwell.graph.read_before_writing import Groups, read_before_writing, readers_of
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import IF, IN_PLACE, SCATTER, STOPS, WHILE, Function, Node, Opaque


def scatter_in_place(function: Function, groups: Groups, over_inputs: bool) -> Groups:
    """Mark each scatter that may write over its operand, and return the groups in an order that allows it.

    It works on the kernels in the order in which they run, since grouping moves a reader to its group's end. With
    `over_inputs`, an input that the function updates may be overwritten too, once nothing can stop the call: a call
    that fails must leave its inputs as they were.
    """
    function.nodes = [node for group in groups for node in group]
    ours = function.made().union(function.inputs if function.is_loop_body else ())
    origins = _origins(function.nodes)
    if function.is_branch:  # the function around a branch settles whether a tensor from outside is needed later
        theirs = set(origins.values()) - ours
    else:
        theirs = {old for new, old in function.updates() if over_inputs and origins.get(new) is old}
    if theirs:
        groups = _with_stops_first(groups)
    ours = (ours | theirs) - function.returned()
    opaque = [node for group in groups for node in group if isinstance(node, Opaque)]
    last_writers = {base: node for node in opaque for base, _ in _writes(node) if base in ours}
    for base, writer in last_writers.items():
        groups = read_before_writing(groups, writer, base)

    marked: dict[Node, Node] = {
        node: replace(node, attributes=node.attributes | {IN_PLACE: True})
        for base, node in last_writers.items()
        if node.name == SCATTER
        and readers_of(groups, base)[-1] == [node]
        and not node.operands[0].adds_symbols
        and all(view.tensor is not base for view in node.operands[1:])
    }
    return [[marked.get(node, node) for node in group] for group in groups]


def _writes(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor that an operation could change where it lies, with the result that it would become."""
    if not isinstance(node, Opaque):
        return
    if node.name in (SCATTER, WHILE) or IN_PLACE in node.attributes:
        yield from zip((view.tensor for view in node.operands), node.results)
    for branch in node.regions if node.name == IF else ():
        origins, made = _origins(branch.nodes), branch.made()
        for view, result in zip(branch.outputs, node.results):
            if (base := origins.get(view.tensor, view.tensor)) not in made:
                yield base, result


def _origins(nodes: Iterable[Node]) -> dict[Tensor, Tensor]:
    """For each result of a chain of writes, the tensor that the chain starts from."""
    origins: dict[Tensor, Tensor] = {}
    for node in nodes:
        origins.update({result: origins.get(base, base) for base, result in _writes(node)})
    return origins


def _with_stops_first(groups: Groups) -> Groups:
    """Move what can stop the call, with all that it depends on, in front of the other work."""
    needed: set[Tensor] = set()
    early, late = [], []
    for group in reversed(groups):
        inner = Function("group", nodes=group)
        stops = any(isinstance(node, Opaque) and node.name in STOPS for node in inner.walk())
        if stops or not needed.isdisjoint(inner.made()):
            needed.update(inner.captured())
            early.append(group)
        else:
            late.append(group)
    return early[::-1] + late[::-1]
