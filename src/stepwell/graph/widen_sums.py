"""Accumulate the plain path's sums in f64. It adds terms one by one, and in f32 a long sum would stop growing."""

from dataclasses import replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise


def widen_sums(function: Function) -> None:
    function.nodes = [part for node in function.nodes for part in _widened(node)]


def _widened(node: Node) -> list[Node]:
    if not isinstance(node, Generic) or not (term := idioms.reduced_term(node.body)):
        return [node]
    if not isinstance(node.body[0], Apply) or (node.body[0].name, term.type) != ("arith.addf", "f32"):
        return [node]

    def widen(value: Expr) -> Expr:
        return (
            expr.const(value.value, "f64")
            if isinstance(value, expr.Const)
            else expr.apply("arith.extf", value, type="f64")
        )

    total = Tensor("f64", node.shape)
    wide = replace(node, results=(total,), body=(Accumulator(0, "f64") + widen(term),), init=(widen(node.init[0]),))
    rounded = expr.apply("arith.truncf", View(total, node.shape).at(poly.counters(node.parallel)), type="f32")
    return [wide, elementwise(node.shape, rounded, node.location, node.results[0])]
