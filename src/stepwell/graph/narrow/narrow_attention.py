"""Round each attention's queries, keys and values to bf16, so that its schedule may multiply in that type."""

from stepwell.graph.operands import mapped
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import attentions_in
from stepwell.ir.analysis.dots import nearly_rounded
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr, Load, as_float
from stepwell.ir.loops.function import Function, Generic, Node


def narrow_attention(function: Function) -> None:
    operands: dict[Node, list[Load]] = {}
    for attention in attentions_in(function):
        if not attention.has_few_queries:  # which would spend longer on rounding its keys than on multiplying them
            inner = {result for node in attention.nodes for result in node.results}
            for member in attention.operations:
                factors = (load for load in idioms.factors(member.body) if load.tensor not in inner)
                operands[member] = [load for load in factors if load.type != "bf16"]
    nodes: list[Node] = []
    for node in function.nodes:
        narrowed: dict[Expr, Expr] = {}
        for load in operands.get(node, ()):
            copy, moved = mapped(load, nearly_rounded, node.location)
            narrowed[as_float(load)] = as_float(moved)
            nodes.append(copy)
        if narrowed and isinstance(node, Generic):
            node = node.with_expressions(lambda roots: expr.replace(roots, narrowed))
        nodes.append(node)
    function.nodes = nodes
