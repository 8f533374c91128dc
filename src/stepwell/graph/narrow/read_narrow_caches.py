"""Let an attention read keys and values of 16 bits where they lie, and not from a wide copy.

%k = extf(%cache[0:n])                  scores = contraction(%q, extf(%cache[0:n]))
scores = contraction(%q, %k)
"""

from stepwell.graph.inline import inline
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import attentions_in
from stepwell.ir.loops.function import Function, Generic, Node
from stepwell.ir.loops.writer import has_indexing_map


def read_narrow_caches(function: Function) -> None:
    weight_only = function.weight_only()
    widenings = {node.results[0]: node for node in function.nodes if isinstance(node, Generic) and _only_widens(node)}
    changed: dict[Node, Generic] = {}
    for attention in attentions_in(function) if widenings else ():
        for product in attention.operations:
            for load in idioms.factors(product.body):
                if load.tensor in widenings and load.tensor not in weight_only and not load.padding:
                    current = changed.get(product, product)
                    changed[product] = inline(widenings[load.tensor], current) or current
    function.nodes = [changed.get(node, node) for node in function.nodes]
    function.drop_dead_nodes()


def _only_widens(node: Generic) -> bool:
    source = idioms.plain_factor(node.body[0]) if len(node.body) == 1 and not node.is_reduction else None
    is_widened = source is not None and (source.type, node.results[0].type) in (("f16", "f32"), ("bf16", "f32"))
    return is_widened and source is not None and not source.padding and has_indexing_map(source)
