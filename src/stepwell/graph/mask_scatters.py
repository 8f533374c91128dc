"""Turn a choice between a tensor and a scatter into it into a scatter that skips some positions.

Under `vmap` a branch runs both ways and then selects, which would be two passes over the tensor for each write:

%b = scatter(%a, %rows, %x)           %c = scatter(%a, select(%flags[...], %rows, -1), %x)
%c = select(%flags, %b, %a)
"""

from collections.abc import Iterator

from stepwell.graph.inline import inline
from stepwell.graph.move_scatter import SKIPPED, is_worth_moving, move_scatter, row_width
from stepwell.ir.analysis.strided import Strided
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Expr, Load, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, Opaque, as_scatter, renamed_views, with_tensors
from stepwell.ir.loops.reindex import over_own_loops


def mask_scatters(function: Function) -> None:
    if not any(map(as_scatter, function.nodes)):
        return
    scatters: dict[Tensor, Opaque] = {}
    broadcasts: dict[Tensor, Generic] = {}
    renamed: dict[Tensor, Tensor] = {}
    original, function.nodes = function.nodes, []
    for node in original:
        node = with_tensors(node, renamed)
        masked = []
        if isinstance(node, Generic) and not node.is_reduction and len(node.body) == 1:
            choice = node
            for tensor in filter(broadcasts.__contains__, node.inputs):  # a condition with several readers is not fused
                choice = inline(broadcasts[tensor], choice) or choice
            if node.results[0].type == "i1" and _is_broadcast(choice.body[0], choice):
                broadcasts[node.results[0]] = choice
            masked = _as_scatters(function, choice, scatters)
        if masked:
            renamed[node.results[0]] = masked[-1].results[0]
        function.nodes += masked or [node]
        scatters.update((new.results[0], scatter) for new in masked or [node] if (scatter := as_scatter(new)))
    function.outputs = renamed_views(function.outputs, renamed)
    function.drop_dead_nodes()


def _is_broadcast(part: Expr, node: Generic) -> bool:
    """Whether a part of a node's body is the same all along one of its loops."""
    return any(size != 1 and poly.loop(number) not in part.loops for number, size in enumerate(node.sizes))


def _choices(value: Expr, condition: Expr) -> Iterator[tuple[Expr, Expr]]:
    """The leaves of a tree of selects, each with the condition under which it is chosen."""
    if isinstance(value, Apply) and value.name == "arith.select":
        flag, chosen, other = value.args
        yield from _choices(chosen, condition & flag)
        yield from _choices(other, condition & ~flag)
    else:
        yield value, condition


def _as_scatters(function: Function, node: Generic, scatters: dict[Tensor, Opaque]) -> list[Node]:
    """The scatters that replace a node which selects among scatters, or an empty list for any other node.

    The last operation gives the node's result.
    """
    if not all(poly.at_most(1, size) for size in node.sizes):
        return []
    choices, count = list(_choices(node.body[0], expr.const(1, "i1"))), node.results[0].count
    histories = []  # for each choice: its tensor, and then the operands of the scatters that made it
    for value, condition in choices:
        if not isinstance(value, Load) or value.padding or value.tensor.count != count:
            return []
        if Strided.of(value.offset, node.sizes) != Strided.whole(count):
            return []
        if not _is_broadcast(condition, node):
            return []  # to compute that condition would be a pass over the tensor itself
        histories.append([value.tensor])
        while scatter := scatters.get(histories[-1][-1]):
            histories[-1].append(scatter.operands[0].tensor)
    base = next((tensor for tensor in histories[0] if all(tensor in history for history in histories)), None)
    if base is None:
        return []
    writes = [
        (scatters[tensor], condition)
        for history, (_, condition) in zip(histories, choices)
        for tensor in reversed(history[: history.index(base)])
    ]
    nodes: list[Node] = []
    # Each element meets one condition alone, so the writes of different choices never touch the same element.
    for scatter, condition in writes if is_worth_moving(function, [s for s, _ in writes], base) else ():
        nodes += _masked(scatter, nodes[-1].results[0] if nodes else base, condition, node)
    return nodes


def _masked(scatter: Opaque, base: Tensor, condition: Expr, choice: Generic) -> list[Node]:
    """Operations that apply a scatter to the elements of `base` for which a condition in a choice's loops holds."""
    flags, flag = over_own_loops(condition, choice)
    varying = max((loop.number + 1 for loop in condition.loops), default=0)
    run = poly.product(choice.sizes[varying:])  # how many consecutive elements share one flag
    width = row_width(scatter, [run, base.count])
    spread = Strided.of(flag.offset, (*choice.sizes[:varying], run // width))
    assert spread, "a dense tensor is evenly spaced"

    def place(row: Expr) -> Expr:
        number = expr.apply("arith.index_cast", spread.offset_of(row), type="index")
        return expr.select(expr.load(flag.tensor, [flag.tensor.count], [number]), row, SKIPPED)

    return [flags, *move_scatter(scatter, base, width, place)]
