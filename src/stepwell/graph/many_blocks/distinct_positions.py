"""Mark each scatter whose positions are a linear function of its loops that never gives the same value twice.

A slice at an offset that comes from data is one, as `dynamic_update_slice` writes it.
"""

from dataclasses import replace

from stepwell.ir.analysis.attention import producers_in
from stepwell.ir.analysis.polynomials import as_polynomial
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import DISTINCT, Function, Generic, Node, as_scatter
from stepwell.ir.loops.poly import Size


def mark_distinct_positions(function: Function) -> None:
    producers = producers_in(function)

    def marked(node: Node) -> Node:
        scatter = as_scatter(node)
        source = scatter and producers.get(scatter.operands[1].tensor)
        if scatter and source and not source.is_reduction and _never_repeats(source):
            return replace(scatter, attributes=scatter.attributes | {DISTINCT: True})
        return node

    function.nodes = list(map(marked, function.nodes))


def _never_repeats(node: Generic) -> bool:
    """Whether each loop's step is longer than all that the loops with shorter steps cover together."""
    if (position := as_polynomial(node.body[0], allows_unknowns=True)) is None:
        return False
    steps = []
    for number, size in enumerate(node.sizes):
        step = poly.coefficient(position, poly.loop(number))
        if step is None or any(atom.kind != "symbol" for atom in poly.variables(step)):
            return False
        steps.append((-step if poly.at_most(step, 0) else step, size))
    covered: Size = 0
    for step, size in sorted(steps, key=lambda pair: poly.estimate(pair[0])):
        if not poly.at_most(covered + 1, step):
            return False
        covered += step * (size - 1)
    return covered == 0 or poly.estimate(covered) < 2**63  # beyond that, positions would wrap around
