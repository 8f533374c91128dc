"""Give a contraction a transposed copy of an operand that it would read against the grain, as a weight's gradient does.

contraction(%y[k, m], %x[k, n])        %t = transpose(%y)
                                       contraction(%t[m, k], %x[k, n])

Each step would otherwise touch another cache line, in few sets, and do so again for every panel of columns.

An operand whose rows lie unevenly by open sizes, as under a pointwise convolution with a stride, gets a copy too.
"""

import itertools
from collections.abc import Sequence

from stepwell.graph.preferences import Preferences
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise
from stepwell.ir.loops.poly import Atom

# The fewest vectors of columns, depth and stride. With fewer the copy does not pay, or the cache holds the lines.
LEAST_VECTORS = 32
LEAST_VECTORS_FOR_UNEVEN_ROWS = 8  # of columns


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
    for load, other in zip(operands, operands[::-1]):
        is_wide = poly.at_most(LEAST_VECTORS_FOR_UNEVEN_ROWS * preferences.lanes(load.type), node.shape[-1])
        rows = sorted(load.loops - other.loops)
        if column not in load.loops and is_wide and _lie_unevenly(load, rows, node):
            return load
    return None


def _lie_unevenly(load: Load, rows: Sequence[Atom], node: Generic) -> bool:
    """Whether a register tile that runs on across open loops would have to work out each row's place by itself."""
    if sum(not isinstance(node.sizes[loop.number], int) for loop in rows) < 2:
        return False
    steps = [(load.stride(loop), node.sizes[loop.number]) for loop in rows]
    return any(inner is None or outer != inner * size for (outer, _), (inner, size) in itertools.pairwise(steps))
