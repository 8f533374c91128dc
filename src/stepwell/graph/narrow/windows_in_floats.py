"""Sum a depthwise convolution of bytes in f32, which is exact for so few terms.

No dot product serves it, since each channel has a sum of its own, and multiplying integers takes three times as long as
an FMA.
"""

from dataclasses import replace

from stepwell.graph.inline import inline
from stepwell.graph.operands import mapped
from stepwell.graph.shared_nodes import element_of
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Tensor, apply, as_float
from stepwell.ir.loops.function import Function, Generic, Node, elementwise
from stepwell.ir.loops.nest import Nest

MOST_TAPS = 2**24 // 2**14  # f32 holds every integer up to 2²⁴


def windows_in_floats(function: Function) -> None:
    weight_only = function.weight_only()
    conversions: dict[Tensor, Generic] = {}
    nodes: list[Node] = []
    for node in function.nodes:
        if isinstance(node, Generic) and not node.is_reduction:
            for tensor in (tensor for tensor in node.inputs if tensor in conversions):
                node = inline(conversions[tensor], node) or node
        window = Contraction.of(Nest.of(node)) if isinstance(node, Generic) and node.parallel else None
        if not isinstance(node, Generic) or not window or not _suits(node, window):
            nodes.append(node)
            continue
        factors = []
        for load in (window.left, window.right):
            if load.tensor in weight_only:
                copy, load = mapped(load, as_float, node.location)
                nodes.append(copy)
            factors.append(as_float(load))
        sums, update = Tensor("f32", node.shape), Accumulator(0, "f32") + factors[0] * factors[1]
        whole = apply("arith.fptosi", element_of(sums), type="i32")
        conversions[node.results[0]] = elementwise(node.shape, whole, node.location, node.results[0])
        nodes += replace(node, results=(sums,), body=(update,), init=(update.like(0),)), conversions[node.results[0]]
    function.nodes = nodes
    function.drop_dead_nodes()


def _suits(node: Generic, window: Contraction) -> bool:
    is_of_bytes = (*window.types, window.type) == ("i8", "i8", "i32") and node.init[0] is expr.const(0, "i32")
    slides = any(idioms.sliding_loops(load, node.parallel) for load in (window.left, window.right))
    return is_of_bytes and slides and node.parallel - 1 in window.batch and poly.at_most(window.extents[2], MOST_TAPS)
