"""Move whatever depends on weights alone into a function `prepare`, which runs once.

The host function then takes the weights listed in its `stepwell.kept`, followed by the results of `prepare`.
"""

from collections.abc import Callable

from stepwell.graph.narrow.contents import content_type, source_numbers
from stepwell.ir.loops.function import CONTENTS, KEPT, LAYER, Function, Generic, Node, View, prepare_name, regions_of


def lift_from_regions(function: Function, optimize: Callable[[Function], None]) -> None:
    """Optimize each branch and loop, and move its weight-only work out in front of it."""
    weight_only = function.weight_only()
    nodes: list[Node] = []
    for node in function.nodes:
        for region in regions_of(node):
            region.weights = weight_only.intersection(region.captured())
            optimize(region)
            lifted = Function("lifted", nodes=[inner for inner in region.nodes if isinstance(inner, Generic)])
            lifted.outputs = [View(tensor, tensor.shape) for tensor in region.weight_only()]
            lifted.drop_dead_nodes()
            region.nodes = [inner for inner in region.nodes if inner not in lifted.nodes]
            nodes += lifted.nodes
        nodes.append(node)
    function.nodes = nodes


def hoist_weights(function: Function) -> Function:
    """Move the weight-only work out of a function, and return the function `prepare` that does it."""
    hoisted = function.weight_only()
    weights = [tensor for tensor in function.inputs if tensor in function.weights]
    prepare = Function(prepare_name(function.name), inputs=weights, weights=set(weights))
    prepare.attributes = {name: value for name, value in function.attributes.items() if name == LAYER}
    operations = [node for node in function.nodes if isinstance(node, Generic)]
    prepare.nodes = [*operations]
    function.nodes = [node for node in function.nodes if hoisted.isdisjoint(node.results)]
    function.drop_dead_nodes()

    needed = function.returned().union(*(node.inputs for node in function.nodes))
    prepared = [result for node in prepare.nodes for result in node.results if result in hoisted and result in needed]
    prepare.outputs = [View(tensor, tensor.shape) for tensor in prepared]
    prepare.drop_dead_nodes()

    kept = [number for number, tensor in enumerate(weights) if tensor in needed]
    changing = [tensor for tensor in function.inputs if tensor not in function.weights]
    function.inputs = [*changing, *(weights[number] for number in kept), *prepared]
    function.weights = set(function.inputs[len(changing) :])
    function.attributes[KEPT] = kept
    producers = {result: node for node in operations for result in node.results}
    sources = source_numbers(weights, operations)
    function.attributes[CONTENTS] = [
        {"type": content_type(tensor, producers), "source": sources.get(tensor, -1)}
        for tensor in function.inputs[len(changing) :]
    ]
    return prepare
