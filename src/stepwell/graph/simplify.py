"""Fold views and constants into the operations that read them, and drop repeated, empty and unused work.

%t = transpose(%w)                        %y = contraction(%x[m, k], %w[n, k])
%y = contraction(%x[m, k], %t[k, n])
"""

from dataclasses import replace

from stepwell.graph.inline import inline
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Load, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, renamed_views, with_tensors
from stepwell.ir.loops.reindex import tidy
from stepwell.ir.loops.writer import has_indexing_map

FREE_OPERATIONS = 6  # an expression of indices this small is cheaper to compute again than to load


def simplify(function: Function) -> None:
    renamed: dict[Tensor, Tensor] = {}
    free: dict[Tensor, Generic] = {}
    seen: dict[object, Generic] = {}
    nodes: list[Node] = []
    for original in function.nodes:
        node = with_tensors(original, renamed)
        if isinstance(node, Generic):
            node = _normalize(node)
            for tensor in node.inputs:
                if tensor in free and (inlined := inline(free[tensor], node)) and _stays_plain(node, inlined, tensor):
                    node = inlined
            twin = seen.setdefault((node.sizes, node.parallel, node.body, node.init), node)
            same = twin.results if twin is not node else _copied(node)
            if same:
                renamed.update(zip(node.results, (renamed.get(tensor, tensor) for tensor in same)))
                continue
            if _is_free(node):
                free[node.results[0]] = node
        nodes.append(node)
    function.nodes = nodes
    function.outputs = renamed_views(function.outputs, renamed)
    function.drop_dead_nodes()


def _normalize(node: Generic) -> Generic:
    """Remove loops that run once or never, and loads from empty tensors."""
    node = node.without_empty_loops()
    if 1 in node.sizes:
        node = node.with_order([number for number, size in enumerate(node.sizes) if size != 1])
    if node.init and node.parallel == len(node.sizes):
        starts = {Accumulator(number, start.type): start for number, start in enumerate(node.init)}
        node = replace(node, body=expr.replace(node.body, starts), init=())
    return node.without_empty_loads().with_loads(lambda load: tidy(load, node.sizes))


def _copied(node: Generic) -> tuple[Tensor, ...]:
    """The tensor that an operation merely copies, in a tuple, or an empty tuple if it does more."""
    value = node.body[0]
    if len(node.body) == 1 and isinstance(value, Load) and not value.padding and not node.is_reduction:
        in_order = value.offset == poly.linearize(poly.counters(node.parallel), node.shape)
        if in_order and value.tensor.count == node.results[0].count:
            return (value.tensor,)
    return ()


def _is_free(node: Generic) -> bool:
    if node.is_reduction or len(node.body) != 1:
        return False
    if isinstance(node.body[0], Load):
        return has_indexing_map(node.body[0])
    return not node.loads and len(expr.walk(node.body)) <= FREE_OPERATIONS


def _stays_plain(before: Generic, after: Generic, tensor: Tensor) -> bool:
    """Whether inlining `tensor` has left a reduction's padded operand a plain load.

    It must stay one, since a select in the innermost loop costs more than a copy.
    """
    if not before.is_reduction or not any(load.padding for load in before.loads if load.tensor is tensor):
        return True
    return len(expr.walk(after.body)) <= len(expr.walk(before.body))
