"""Move each elementwise operation into the one operation that reads it, if that reads every element once.

%a = add(%x, %y)          %b = exp(add(%x, %y))
%b = exp(%a)
"""

from stepwell.graph.inline import inline
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import Function, Generic, Node

# Past these a kernel spills registers, outruns the hardware's prefetchers, and is slow to compile.
MOST_OPERATIONS = 200
MOST_LOADS = 24


def fuse_elementwise(function: Function) -> None:
    nodes: dict[int, Node] = dict(enumerate(function.nodes))
    returned, weight_only = function.returned(), function.weight_only()
    readers: dict[Tensor, set[int]] = {}
    # From the end, so that the branches of a diamond have already met when its top is reached.
    for position, node in reversed(list(nodes.items())):
        home = position
        users = readers.get(node.results[0], set()) if len(node.results) == 1 else set()
        if isinstance(node, Generic) and not node.is_reduction and len(users) == 1 and node.results[0] not in returned:
            (user,) = users
            consumer = nodes[user]
            hoistable = node.results[0] in weight_only and weight_only.isdisjoint(consumer.results)
            if (
                isinstance(consumer, Generic)
                and not hoistable
                and _pays(node, consumer)
                and (fused := inline(node, consumer))
            ):
                nodes[user], home = fused, user
                del nodes[position]
        for tensor in node.inputs:
            readers.setdefault(tensor, set()).add(home)
    function.nodes = list(nodes.values())
    function.drop_dead_nodes()


def _pays(producer: Generic, consumer: Generic) -> bool:
    loads = [load for load in consumer.loads if load.tensor is producer.results[0]]
    if len(loads) != 1:
        return False
    (load,) = loads
    reads_once = len(load.loops) == len(consumer.sizes) and all(len(poly.loops_in(index)) <= 1 for index in load.index)
    return (
        reads_once
        and not (load.padding and consumer.is_reduction)
        and len(expr.walk(producer.body + consumer.body)) <= MOST_OPERATIONS
        and len(producer.loads) + len(consumer.loads) <= MOST_LOADS
    )
