"""Store in bf16 the tensors on the way to a product that only it, windows and elementwise operations read.

Once products are fast, a convolutional network's time goes to moving those tensors. What a norm, a softmax or an
attention reads stays in f32.
"""

from dataclasses import replace

from stepwell.graph.simplify import simplify
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.dots import nearly_rounded
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, Load, Tensor, as_float, is_op
from stepwell.ir.loops.function import Function, Generic, Node

LEAST_BYTES = 32 << 10  # a smaller tensor stays in L1, where converting it gains nothing


def narrow_activations(function: Function) -> None:
    users, kept = function.users(), function.returned() | function.weight_only()
    feeding = _feeding_products(function)
    narrow: dict[Tensor, Tensor] = {}
    for node in function.nodes:
        if isinstance(node, Generic) and not node.is_reduction and [result.type for result in node.results] == ["f32"]:
            readers, (tensor,) = users[node.results[0]], node.results
            is_large = 4 * poly.estimate(tensor.count) > LEAST_BYTES
            pays = any(map(_only_rounds, readers)) or (is_large and any(map(_is_quantizer_or_window, readers)))
            if pays and tensor not in kept and all(_takes_bf16(reader) and reader in feeding for reader in readers):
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
    """Rounding makes neighbours equal, so one that compares two tensors does not, as when it looks for peaks."""
    if not isinstance(node, Generic) or (node.is_reduction and not _is_quantizer_or_window(node)):
        return False
    tests = (part for part in expr.walk(node.body) if isinstance(part, Apply) and part.name == "arith.cmpf")
    return not any(all(map(expr.loads, ([test.args[0]], [test.args[1]]))) for test in tests)


def _feeding_products(function: Function) -> set[Node]:
    """The operations that lead to a product with weights, which is rounded anyway."""
    weight_only, needed, feeding = function.weight_only(), set[Tensor](), set[Node]()
    for node in reversed(function.nodes):
        factors = idioms.factors(node.body) if isinstance(node, Generic) and not _is_quantizer_or_window(node) else ()
        if not needed.isdisjoint(node.results) or any(load.tensor in weight_only for load in factors):
            feeding.add(node)
            needed.update(node.inputs)
    return feeding
