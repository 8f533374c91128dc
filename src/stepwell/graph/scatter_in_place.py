"""Let a scatter write over its operand where nothing reads that afterwards.

That is how a loop fills a table row by row, and how a step of decoding adds a row to its caller's key-value cache.
"""

from dataclasses import replace

from stepwell.ir.expr import Tensor
from stepwell.ir.function import CHECK, IN_PLACE, MEASURE, SCATTER, UPDATES, WORDS, Function, Node, Opaque

Groups = list[list[Node]]


def scatter_in_place(function: Function, groups: Groups, over_inputs: bool) -> Groups:
    """It works on the kernels in the order in which they run, since grouping moves a reader to its group's end.

    With `over_inputs`, an input that the function updates may be overwritten too, once nothing can stop the call: a
    call that fails must leave its inputs as they were.
    """
    function.nodes = [node for group in groups for node in group]
    updated = _updated_inputs(function) if over_inputs else set()
    if updated:
        early = _needed_by_stops(groups)
        late = [group for group in groups if group not in early]
        updated &= {_base(group[0]) for group in late}
        groups = early + late if updated else groups
        function.nodes = [node for group in groups for node in group]
    chosen = _last_readers(function, updated)
    marked = {node: replace(node, attributes=node.attributes | {IN_PLACE: True}) for node in chosen}
    groups = [[marked.get(node, node) if isinstance(node, Opaque) else node for node in group] for group in groups]
    function.nodes = [node for group in groups for node in group]
    return groups


def _base(node: Node) -> Tensor | None:
    return node.operands[0].tensor if isinstance(node, Opaque) and node.name == SCATTER else None


def _last_readers(function: Function, inputs: set[Tensor]) -> list[Opaque]:
    """The scatters that can overwrite their operand, if they may also overwrite these inputs."""
    users, returned, ours = function.users(), function.returned(), function.made() | inputs
    carried = {(old, new.tensor) for old, new in zip(function.inputs, function.outputs) if function.is_loop_body}
    found = []
    for node in function.nodes:
        if not isinstance(node, Opaque) or node.name != SCATTER:
            continue
        base, *others = (operand.tensor for operand in node.operands)
        is_ours = (base in ours or (base, node.results[0]) in carried) and not node.operands[0].adds_symbols
        has_alias = any(isinstance(user, Opaque) and user.name == WORDS for user in users[base])
        if is_ours and not has_alias and users[base][-1] is node and base not in returned and base not in others:
            found.append(node)
    return found


def _updated_inputs(function: Function) -> set[Tensor]:
    """Those whose new value comes of scatters alone."""
    inputs, outputs = dict(enumerate(function.inputs)), dict(enumerate(view.tensor for view in function.outputs))
    origins: dict[Tensor | None, Tensor] = {}
    for node in _last_readers(function, set(function.inputs) - function.weights):
        origins[node.results[0]] = origins.get(node.operands[0].tensor, node.operands[0].tensor)
    pairs = ((outputs.get(new.value), inputs.get(old.value)) for new, old in function.attributes.get(UPDATES, ()))
    return {old for new, old in pairs if old and origins.get(new) is old}


def _needed_by_stops(groups: Groups) -> Groups:
    """The checks and measurements, with all that they depend on, in order."""
    needed: set[Tensor] = set()
    found = []
    for group in reversed(groups):
        inner = Function("group", nodes=group)
        stops = any(isinstance(node, Opaque) and node.name in (CHECK, MEASURE) for node in inner.walk())
        if stops or not needed.isdisjoint(inner.made()):
            needed.update(inner.captured())
            found.append(group)
    return found[::-1]
