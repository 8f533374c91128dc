"""Store a contraction's weights in panels, in exactly the order in which its kernel reads them.

contraction(%x[m, k], %w[n, k])        %p = pack(%w)
                                       contraction(%x[m, k], %p[n floordiv 16, k, n mod 16])
"""

from stepwell.graph.preferences import Preferences
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise
from stepwell.ir.loops.reindex import redirect
from stepwell.ir.loops.writer import has_indexing_map


def pack_weights(function: Function, preferences: Preferences) -> None:
    weight_only = function.weight_only()
    packs: dict[object, Generic] = {}
    moved: list[tuple[Load, Load]] = []
    nodes: list[Node] = []
    for node in function.nodes:
        if isinstance(node, Generic) and node.parallel and weight_only.isdisjoint(node.results):
            column = poly.loop(node.parallel - 1)
            weights = [e for e in idioms.factors(node.body) if e.tensor in weight_only and column in e.loops]
            if len(weights) == 1 and (packing := _pack(node, weights[0], preferences)):
                pack, index = packing
                pack = packs.setdefault((pack.sizes, pack.body), pack)
                packed = View(pack.results[0], pack.shape).at(index)
                if weights[0].shape == tuple(
                    node.sizes[a.number] if (a := poly.as_atom(i)) else None for i in weights[0].index
                ):
                    moved.append((weights[0], packed))
                node = node.with_expressions(lambda roots: expr.replace(roots, {weights[0]: packed}))
        nodes.append(node)
    # A pack goes right after its source, which is before anything that may now read it instead.
    function.nodes = [pack for pack in packs.values() if pack.inputs[0] in function.weights]
    for node in nodes:
        function.nodes.append(_gathering_from_packed(node, moved))
        function.nodes += [pack for pack in packs.values() if pack.inputs[0] in node.results]


def _pack(node: Generic, weight: Load, preferences: Preferences) -> tuple[Generic, poly.Shape] | None:
    """The operation that packs a weight, and the index into its result."""
    column = poly.loop(node.parallel - 1)
    others = sorted(weight.loops - {column})
    sizes = [node.sizes[loop.number] for loop in (*others, column)]
    if idioms.panel_of(weight, column):
        return None  # `keep_narrow` has packed it
    if weight.padding or not has_indexing_map(weight) or idioms.sliding_loops(weight, node.parallel):
        return None
    if not all(isinstance(size, int) for size in (*sizes, *weight.shape, poly.split_constant(weight.offset)[0])):
        return None
    rows = [size for number, size in enumerate(node.shape) if poly.loop(number) not in weight.loops]
    is_window = all(column in load.loops for load in idioms.factors(node.body))
    width = preferences.panel(
        poly.product(rows[-1:] if is_window else rows), sizes[-1], node.results[0].type, is_window
    )
    if width is None:
        return None
    panels = sum(loop.number < node.parallel for loop in others)  # the position of the loop over panels
    shape = [*sizes[:panels], poly.ceil_div(sizes[-1], width), *sizes[panels:-1], width]
    new = poly.counters(len(shape))
    binding = dict(zip(others, new[:panels] + new[panels + 1 : -1])) | {column: new[panels] * width + new[-1]}
    overruns = [
        dim for dim, index in enumerate(weight.index) if column in poly.variables(index) and sizes[-1] % width != 0
    ]
    (value,) = expr.substitute([weight.with_padding(overruns)], binding)
    kept = [loop.poly for loop in others]
    return elementwise(shape, value, node.location), (
        *kept[:panels],
        column.poly // width,
        *kept[panels:],
        column.poly % width,
    )


def _gathering_from_packed(node: Node, moved: list[tuple[Load, Load]]) -> Node:
    """Let an embedding that is tied to a contraction read the packed copy, so that the original need not be kept."""
    for weight, packed in moved:
        if isinstance(node, Generic) and any(load.args for load in node.loads if load.tensor is weight.tensor):

            def change(load: Load) -> Load | None:
                binding = {atom: index for old, index in zip(weight.index, load.index) if (atom := poly.as_atom(old))}
                index = tuple(poly.substitute(position, binding) for position in packed.index)
                return None if load.padding else Load(packed.tensor, packed.shape, index, None, load.args)

            node = redirect(node, weight.tensor, weight.shape, change) or node
    return node
