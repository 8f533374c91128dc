"""Store in bf16 the intermediate tensors that only narrow products, windows and elementwise operations read.

Once products are fast, a convolutional network's time goes to moving those tensors. What a norm, a softmax or an
attention reads stays in f32.
"""

from dataclasses import replace

from stepwell.graph.shared_nodes import as_float
from stepwell.graph.simplify import simplify
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.dots import nearly_rounded
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, Load, Tensor, is_op
from stepwell.ir.loops.function import Function, Generic, Node

LEAST_BYTES = 32 << 10  # a smaller tensor stays in L1, where converting it gains nothing


def narrow_activations(function: Function) -> None:
    users, kept = function.users(), function.returned() | function.weight_only()
    narrow: dict[Tensor, Tensor] = {}
    for node in function.nodes:
        if isinstance(node, Generic) and not node.is_reduction and [result.type for result in node.results] == ["f32"]:
            (tensor,) = node.results
            is_large = 4 * poly.estimate(tensor.count) > LEAST_BYTES
            pays = any(map(_only_rounds, users[tensor])) or (
                is_large and any(map(_is_quantizer_or_window, users[tensor]))
            )
            if pays and tensor not in kept and all(map(_takes_bf16, users[tensor])):
                narrow[tensor] = Tensor("bf16", tensor.shape)

    def rule(part: Expr) -> Expr:
        if isinstance(part, Load) and part.tensor in narrow:
            fill = part.padding.fill if part.padding else None
            moved = Load(narrow[part.tensor], part.shape, part.index, None, part.args)
            return as_float(
                moved.with_padding(
                    part.padded_dims, expr.const(fill.value, "bf16") if isinstance(fill, Const) else None
                )
            )
        sources = expr.loads([part]) if part.type == "bf16" else []
        return (
            sources[0]
            if len(sources) == 1 and sources[0].type == "bf16" and part is nearly_rounded(sources[0])
            else part
        )

    for position, node in enumerate(function.nodes if narrow else ()):
        if isinstance(node, Generic):
            node = node.with_expressions(lambda roots: expr.rewrite(roots, rule))
            if node.results[0] in narrow:
                value = nearly_rounded(node.body[0])
                node = replace(node, results=(narrow[node.results[0]],), body=(value,))
            function.nodes[position] = node
    if narrow:
        simplify(function)


def _only_rounds(node: Node) -> bool:
    """Whether an operation is the copy in bf16 that a product of that type reads."""
    return isinstance(node, Generic) and len(node.loads) == 1 and node.body[0] is nearly_rounded(node.loads[0])


def _is_quantizer_or_window(node: Node) -> bool:
    """Whether an operation finds the largest magnitude, for a scale, or is a pool or a depthwise convolution."""
    if not isinstance(node, Generic) or not node.is_reduction:
        return False
    column = poly.loop(max(node.parallel - 1, 0))
    loads = expr.loads(node.body)
    is_window = any(idioms.sliding_loops(load, node.parallel) for load in loads) and all(
        column in load.loops for load in loads
    )
    return is_window or is_op(node.body[0], "arith.maxsi")


def _takes_bf16(node: Node) -> bool:
    return isinstance(node, Generic) and (not node.is_reduction or _is_quantizer_or_window(node))
