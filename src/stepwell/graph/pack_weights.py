"""Store a contraction's weights in panels, in exactly the order in which its kernel reads them.

contraction(%x[m, k], %w[n, k])        %p = pack(%w)
                                       contraction(%x[m, k], %p[n floordiv 16, k, n mod 16])
"""

from stepwell.graph.choices import PANEL, Choices
from stepwell.graph.preferences import Preferences, declared_dot_plan, has_cpu_schedules
from stepwell.graph.tied_tables import Moved, is_whole, looking_up_in
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.dots import dot_types
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Load
from stepwell.ir.loops.function import DOT, Function, Generic, Node, elementwise
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.writer import has_indexing_map

MOST_VECTORS = 8  # in a panel


def pack_weights(function: Function, preferences: Preferences, choices: Choices | None = None) -> None:
    weight_only = function.weight_only()
    packs: dict[object, Generic] = {}
    moved: list[Moved] = []
    nodes: list[Node] = []
    for node in function.nodes:
        if isinstance(node, Generic) and node.parallel and weight_only.isdisjoint(node.results):
            column = poly.loop(node.parallel - 1)
            weights = [e for e in idioms.factors(node.body) if e.tensor in weight_only and column in e.loops]
            if len(weights) == 1 and (packing := _pack(node, weights[0], preferences, choices or Choices())):
                pack, index = packing
                pack = packs.setdefault((pack.sizes, pack.body), pack)
                packed = Load(pack.results[0], pack.shape, index, None, weights[0].args)
                if is_whole(weights[0], node.sizes):
                    moved.append(Moved(weights[0], packed))
                node = node.with_expressions(lambda roots: expr.replace(roots, {weights[0]: packed}))
        nodes.append(node)
    # A pack goes right after its source, which is before anything that may now read it instead.
    function.nodes = [pack for pack in packs.values() if pack.inputs[0] in function.weights]
    for node in nodes:
        function.nodes.append(looking_up_in(node, moved))
        function.nodes += [pack for pack in packs.values() if pack.inputs[0] in node.results]


def _pack(node: Generic, weight: Load, preferences: Preferences, choices: Choices) -> tuple[Generic, poly.Shape] | None:
    """The operation that packs a weight, and the index into its result."""
    column = poly.loop(node.parallel - 1)
    if idioms.panel_of(weight, column):
        return None  # `keep_narrow` has packed it
    # A dimension that is indexed by data, as a mixture's experts are, is packed whole and stays first.
    chosen = {
        atom: size
        for i, size in zip(weight.index, weight.shape)
        if (atom := poly.as_atom(i)) and atom.kind == "operand"
    }
    plain = Load(weight.tensor, weight.shape, tuple(i for i in weight.index if poly.as_atom(i) not in chosen), None, ())
    if len(chosen) != len(weight.args) or any(loop.number >= column.number for e in weight.args for loop in e.loops):
        return None
    if weight.padding or not has_indexing_map(plain) or idioms.sliding_loops(weight, node.parallel):
        return None
    loops = sorted(plain.loops - {column})
    others, sizes = [*chosen, *loops], [*chosen.values(), *(node.sizes[loop.number] for loop in (*loops, column))]
    if not all(isinstance(size, int) for size in (*sizes, *weight.shape, poly.split_constant(weight.offset)[0])):
        return None
    width = _panel_of_words(node, preferences) or _panel(node, weight, preferences, choices)
    if width is None:
        return None
    panels = len(chosen) + sum(loop.number < node.parallel for loop in loops)  # the position of the loop over panels
    shape = [*sizes[:panels], poly.ceil_div(sizes[-1], width), *sizes[panels:-1], width]
    new = poly.counters(len(shape))
    binding = dict(zip(others, new[:panels] + new[panels + 1 : -1])) | {column: new[panels] * width + new[-1]}
    overruns = [
        dim for dim, index in enumerate(weight.index) if column in poly.variables(index) and sizes[-1] % width != 0
    ]
    (value,) = expr.substitute(
        [Load(weight.tensor, weight.shape, weight.index, None, ()).with_padding(overruns)], binding
    )
    kept = [loop.poly for loop in others]
    return elementwise(shape, value, node.location), (
        *kept[:panels],
        column.poly // width,
        *kept[panels:],
        column.poly % width,
    )


def _panel(node: Generic, weight: Load, preferences: Preferences, choices: Choices) -> int | None:
    """The width that the target prefers, unless another is chosen. Those that leave no short last panel come first."""
    column, columns, type = poly.loop(node.parallel - 1), poly.estimate(node.shape[-1]), node.results[0].type
    rows = [size for number, size in enumerate(node.shape) if poly.loop(number) not in weight.loops]
    is_window = all(column in load.loops for load in idioms.factors(node.body))
    usual = preferences.panel(poly.product(rows[-1:] if is_window else rows), columns, type, is_window)
    if not usual or not has_cpu_schedules(preferences):
        return usual
    lanes = preferences.lanes(type)
    widths = range(lanes, min(MOST_VECTORS * lanes + 1, columns + lanes), lanes)
    return choices.choose(
        PANEL, node, usual, sorted(widths, key=lambda n: (columns % n > 0, max(n / usual, usual / n)))
    )


def _panel_of_words(node: Generic, preferences: Preferences) -> int | None:
    """The width that a product of words is packed in, if its multiplier has one of its own."""
    term, contraction = idioms.reduced_term(node.body), Contraction.of(Nest.of(node))
    if not isinstance(term, Apply) or term.name != DOT or not contraction:
        return None
    return declared_dot_plan(preferences, dot_types(term), contraction.shape_in_words(1)).panel
