"""Give a contraction a transposed copy of an operand that it would read against the grain, as a weight's gradient does.

contraction(%y[k, m], %x[k, n])        %t = transpose(%y)
                                       contraction(%t[m, k], %x[k, n])

Each step would otherwise touch another cache line, in few sets, and do so again for every panel of columns.
"""

from stepwell.graph.preferences import Preferences
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise

# The fewest vectors of columns, depth and stride. With fewer the copy does not pay, or the cache holds the lines.
LEAST_VECTORS = 32


def transpose_operands(function: Function, preferences: Preferences) -> None:
    nodes: list[Node] = []
    for node in function.nodes:
        if isinstance(node, Generic) and (load := _against_the_grain(node, preferences)):
            loops = [loop.poly for loop in sorted(load.loops)]
            (value,) = expr.substitute([load], dict(zip(sorted(load.loops), poly.counters(len(loops)))))
            copy = elementwise([node.sizes[loop.number] for loop in sorted(load.loops)], value, node.location)
            moved = View(copy.results[0], copy.shape).at(loops)
            nodes.append(copy)
            node = node.with_expressions(lambda roots: expr.replace(roots, {load: moved}))
        nodes.append(node)
    function.nodes = nodes


def _against_the_grain(node: Generic, preferences: Preferences) -> Load | None:
    operands = idioms.factors(node.body)
    if node.parallel < 2 or any(idioms.sliding_loops(load, node.parallel) or load.args for load in operands):
        return None
    column, deepest = poly.loop(node.parallel - 1), poly.loop(len(node.sizes) - 1)
    depth = poly.product(node.sizes[node.parallel :])
    for load in operands:
        extents = (poly.estimate(node.shape[-1]), poly.estimate(depth), idioms.spacing(load, deepest))
        if column not in load.loops and min(extents) >= LEAST_VECTORS * preferences.lanes(load.type):
            return load
    return None
