"""Find the operations of each attention, so that they become one kernel, which never stores the scores."""

from stepwell.graph.inline import inline
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import Attention
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, Opaque, View
from stepwell.ir.loops.nest import Nest, nests_of

MOST_MASK_OPERATIONS = 60  # the most operations in a score, once the mask is computed in it


def group_attention(function: Function) -> dict[Node, list[Node]]:
    """Put one stand-in in the place of each attention, and return the operations that each stands for."""
    producers = {n.results[0]: n for n in function.nodes if isinstance(n, Generic) and len(n.results) == 1}
    if not any(_is_maximum(node) for node in producers.values()):
        return {}
    users, returned = function.users(), function.returned()
    groups: dict[Node, list[Node]] = {}
    replaced: dict[Node, Node] = {}
    for nest in nests_of(function):
        if not isinstance(nest, Nest) or not (attention := Attention.of(nest, producers)):
            continue
        members = set(attention.operations)
        if any(t in returned or not members.issuperset(users[t]) for node in attention.nodes for t in node.results):
            continue
        group = _with_cheap_masks(attention, producers)
        read = Function("attention", nodes=group).captured()
        stand_in = Opaque("attention", tuple(View(tensor, tensor.shape) for tensor in read), group[-1].results)
        groups[stand_in], replaced[group[-1]] = group, stand_in
    function.nodes = [replaced.get(node, node) for node in function.nodes]
    function.drop_dead_nodes()
    return groups


def _is_maximum(node: Generic) -> bool:
    return node.is_reduction and isinstance(node.body[0], Apply) and node.body[0].name == "arith.maximumf"


def _with_cheap_masks(attention: Attention, producers: dict[Tensor, Generic]) -> list[Node]:
    """An attention's operations, rewritten to compute its masks if the schedule will still recognise them so."""
    nest, members = attention.nest, set(attention.operations)
    square = poly.estimate(nest.sizes[attention.query_loop] * nest.sizes[-1])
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
