"""What the passes that cut a long reduction into parts share: `split_depth` for a CPU, and `split_reductions`."""

from collections.abc import Callable, Sequence

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import attentions_in
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Expr
from stepwell.ir.loops.function import Function, Generic, Node


def cut_reductions(function: Function, cut: Callable[[Generic], Sequence[Generic]]) -> None:
    """Replace each reduction by the operations that `cut` gives for it, if there are any.

    The reductions of an attention stay whole. So do those that read what is computed from weights alone, since that
    may be codes which must stay narrow.
    """
    computed = function.weight_only().difference(function.weights)
    reductions = (node for node in function.nodes if isinstance(node, Generic) and node.is_reduction)
    cuts: dict[Node, Sequence[Node]] = {
        node: nodes for node in reductions if computed.isdisjoint(node.inputs) and (nodes := cut(node))
    }
    if cuts:
        fused = {node for attention in attentions_in(function) for node in attention.operations}
        function.nodes = [new for node in function.nodes for new in (node not in fused and cuts.get(node)) or [node]]


def combined(reduction: Generic, a: Expr, b: Expr) -> Expr:
    """Two values, combined as a reduction combines its terms."""
    combiner = _combiner_of(reduction)
    return expr.apply(combiner.name, a, b, attributes=combiner.attributes)


def neutral_of(reduction: Generic) -> Expr:
    """The value from which a part of a reduction starts."""
    neutral = idioms.identity(_combiner_of(reduction))
    assert neutral is not None
    return neutral


def _combiner_of(reduction: Generic) -> Apply:
    (combiner,) = reduction.body
    assert isinstance(combiner, Apply)
    return combiner
