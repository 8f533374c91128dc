"""Keep an attention in f32 on a GPU where the source widens its operands and never rounds what follows.

%y = attention(extf(%q), extf(%k), extf(%v))        %wide = extf(%v)
                                                    %y = attention(extf(%q), extf(%k), %wide)

With values of half precision, a GPU rounds the softmax's weights to that type for its matrix instructions. That is no
worse than rounding the results, which a kernel cannot always see, since the next one may do it.
"""

from collections.abc import Iterable, Mapping, Sequence

from stepwell.graph.shared_nodes import element_of
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import attentions_in
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Expr, Load, Padding, Tensor, is_op
from stepwell.ir.loops.function import Function, Generic, Node, elementwise

_HALVES = ("f16", "bf16")


def widen_attention(function: Function) -> None:
    users = function.users()
    changed: dict[Node, Sequence[Node]] = {}
    for attention in attentions_in(function):
        values, product = idioms.plain_factor(attention.value), attention.nest.sources[0]
        if values and values.type in _HALVES and not attention.has_few_queries:
            following = _up_to_the_next_products(attention.operations[-1], users)
            if not _rounds([*attention.operations, *following]):
                changed[product] = _with_wide_copy(product, values.tensor)
    function.nodes = [new for node in function.nodes for new in changed.get(node, [node])]


def _up_to_the_next_products(start: Generic, users: Mapping[Tensor, Sequence[Node]]) -> set[Generic]:
    """The operations that a node's results reach without passing through a contraction."""
    reached, waiting = set[Generic](), [start]
    while waiting:
        readers = {user for result in waiting.pop().results for user in users[result] if isinstance(user, Generic)}
        waiting += [node for node in readers - reached if not idioms.factors(node.body)]
        reached |= readers
    return reached


def _rounds(nodes: Iterable[Generic]) -> bool:
    parts = expr.walk([root for node in nodes for root in node.body])
    return any(is_op(part, "arith.truncf") and part.type in _HALVES for part in parts)


def _with_wide_copy(product: Generic, values: Tensor) -> list[Generic]:
    """A copy of the values in f32, and the product that reads it."""
    copy = elementwise(values.shape, expr.as_float(element_of(values)), product.location)

    def rule(part: Expr) -> Expr:
        load = idioms.plain_factor(part) if is_op(part, "arith.extf") else None
        if not load or load.tensor is not values:
            return part
        padding = load.padding and Padding(load.padding.dims, expr.as_float(load.padding.fill))
        return Load(copy.results[0], load.shape, load.index, padding, load.args)

    return [copy, product.with_expressions(lambda roots: expr.rewrite(roots, rule))]
