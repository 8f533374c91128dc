"""Store in bf16 the intermediate tensors that only narrow products, windows and elementwise operations read.

Once products are fast, a convolutional network's time goes to moving those tensors. What a norm, a softmax or an
attention reads stays in f32.
"""

from dataclasses import replace

from stepwell.graph.narrow.steps import bits_of
from stepwell.graph.preferences import Preferences
from stepwell.graph.shared_nodes import as_float
from stepwell.graph.simplify import simplify
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, Load, Tensor, apply, is_op
from stepwell.ir.loops.function import Function, Generic, Node

# Times this, a float has grown by 0.35 to 0.71 of a bf16's last place, so cutting off its low bits then rounds it.
_NUDGE = 1 + 2**-8.5


def narrow_activations(function: Function, preferences: Preferences, has_bf16: bool) -> None:
    """`has_bf16` says that the processor converts to that type in one instruction."""
    users, kept = function.users(), function.returned() | function.weight_only()
    narrow: dict[Tensor, Tensor] = {}
    for node in function.nodes:
        if isinstance(node, Generic) and not node.is_reduction and [result.type for result in node.results] == ["f32"]:
            (tensor,) = node.results
            is_large = 4 * poly.estimate(tensor.count) > preferences.longest_fused_row()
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
        is_round_trip = (
            is_op(part, "arith.truncf") and is_op(part.args[0], "arith.extf") and part.args[0].args[0].type == part.type
        )
        return part.args[0].args[0] if is_round_trip else part

    for position, node in enumerate(function.nodes if narrow else ()):
        if isinstance(node, Generic):
            node = node.with_expressions(lambda roots: expr.rewrite(roots, rule))
            if node.results[0] in narrow:
                value = as_float(node.body[0], "bf16") if has_bf16 else _nearly_rounded(node.body[0])
                node = replace(node, results=(narrow[node.results[0]],), body=(value,))
            function.nodes[position] = node
    if narrow:
        simplify(function)


def _nearly_rounded(value: Expr) -> Expr:
    """An f32 as a bf16 in three operations, where rounding to the nearest even would take nine."""
    high = apply("arith.shrui", bits_of(value * _NUDGE), expr.const(16, "i32"))
    return apply("arith.bitcast", apply("arith.trunci", high, type="i16"), type="bf16")


def _only_rounds(node: Node) -> bool:
    """Whether an operation is the copy in bf16 that a product of that type reads."""
    value = node.body[0] if isinstance(node, Generic) else None
    return (
        value is not None and is_op(value, "arith.truncf") and value.type == "bf16" and isinstance(value.args[0], Load)
    )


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
