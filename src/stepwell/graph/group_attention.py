"""Find the operations of each attention, so that they become one kernel, which never stores the scores."""

from stepwell.graph.inline import inline
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import Attention, attentions_in, producers_in
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, Opaque, View

MOST_MASK_OPERATIONS = 60  # the most operations in a score, once the mask is computed in it


def group_attention(function: Function) -> dict[Node, list[Node]]:
    """Put one stand-in in the place of each attention, and return the operations that each stands for."""
    attentions = list(attentions_in(function))
    if not attentions:
        return {}
    producers, users, returned = producers_in(function), function.users(), function.returned()
    positions = {node: position for position, node in enumerate(function.nodes)}
    groups: dict[Node, list[Node]] = {}
    replaced: dict[Node, Node | None] = {}
    for attention in attentions:
        members, last = set(attention.operations), attention.operations[-1]
        needed = attention.needed_elsewhere(users, returned)
        # With few queries, the kernel can also give each row's peak and total to what follows it.
        offered = {load.tensor for load in attention.statistics.values() if attention.has_few_queries}
        readers = (user for tensor in needed for user in users[tensor] if user not in members)
        if not offered.issuperset(needed) or any(positions[reader] < positions[last] for reader in readers):
            continue
        group = _with_cheap_masks(attention, producers)
        read = Function("attention", nodes=group).captured()
        stand_in = Opaque("attention", tuple(View(tensor, tensor.shape) for tensor in read), (*last.results, *needed))
        groups[stand_in] = group
        replaced.update((member, stand_in if member is last else None) for member in members)
    function.nodes = [kept for node in function.nodes if (kept := replaced.get(node, node))]
    function.drop_dead_nodes()
    return groups


def _with_cheap_masks(attention: Attention, producers: dict[Tensor, Generic]) -> list[Node]:
    """An attention's operations, rewritten to compute its masks if the schedule will still recognise them so."""
    nest, members = attention.nest, set(attention.operations)
    square = poly.estimate(attention.query_count * nest.sizes[-1])
    masks = {t: node for t, node in producers.items() if node not in members and poly.estimate(t.count) >= square}
    rewritten: list[Node] = [*(_with_masks(node, masks) for node in attention.nodes), *nest.sources]
    if rewritten == attention.operations or Attention.in_kernel(Function("attention", nodes=rewritten)):
        return rewritten
    return [*attention.operations]


def _with_masks(node: Generic, producers: dict[Tensor, Generic]) -> Generic:
    """Compute a mask where it is used, if that is cheap: it then takes no memory."""
    while not idioms.factors(node.body):
        for tensor in node.inputs:
            if (mask := producers.get(tensor)) and _is_cheap(mask, node) and (inlined := inline(mask, node)):
                node = inlined
                break
        else:
            break
    return node


def _is_cheap(mask: Generic, user: Generic) -> bool:
    parts = expr.walk(mask.body + user.body)
    is_square = sum(poly.estimate(size) > 1 for size in mask.shape) >= 2
    reads_less = (
        all(not load.padding and len(load.loops) < mask.parallel for load in mask.loads) or len(mask.loads) == 1
    )
    is_simple = not any(isinstance(part, Apply) and part.name.startswith("math.") for part in expr.walk(mask.body))
    return not mask.is_reduction and is_square and reads_less and is_simple and len(parts) <= MOST_MASK_OPERATIONS
