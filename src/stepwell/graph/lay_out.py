"""Choose the order in which each intermediate tensor is stored, and each reduction's loop order.

A contraction or a window stores its result with the dimension it will be vectorized along innermost: the output
channels, for a convolution. Every other operation follows its largest operand, so that this order carries through
the graph, and its readers' indexing maps absorb the difference.
"""

from dataclasses import replace

from stepwell.graph.preferences import Preferences
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load, Tensor
from stepwell.ir.loops.function import Function, Generic, Node, View, elementwise
from stepwell.ir.loops.reindex import redirect


def lay_out(function: Function, preferences: Preferences) -> None:
    nodes = list(function.nodes)
    returned, weight_only = function.returned(), function.weight_only()
    position_of = {node: position for position, node in enumerate(nodes)}
    readers = {tensor: [position_of[user] for user in users] for tensor, users in function.users().items()}
    reduced = {result for node in nodes if isinstance(node, Generic) and node.is_reduction for result in node.results}
    function.nodes = []
    for position in range(len(nodes)):
        node = nodes[position]
        if not isinstance(node, Generic) or not node.loads:
            function.nodes.append(node)
            continue
        main = max(
            node.loads, key=lambda load: (len(load.loops), load.tensor in reduced, poly.estimate(load.tensor.count))
        )
        column = _column_loop(node, weight_only, preferences)
        if column is not None:
            main = next((load for load in idioms.factors(node.body) if poly.loop(column) not in load.loops), main)
        node = _with_reduction_order(node, main)
        order = _following(main, range(node.parallel))
        order.sort(key=lambda number: number == column)
        if order == sorted(order) or len(node.results) != 1:
            function.nodes.append(node)
            continue
        (old,) = node.results
        new = Tensor(old.type, tuple(node.shape[number] for number in order))
        moved = {user: _read_permuted(nodes[user], node, new, order) for user in readers.get(old, [])}
        needs_old_order = old in returned or None in moved.values()
        if needs_old_order and column is None:
            function.nodes.append(node)
            continue
        function.nodes.append(
            replace(node.with_order([*order, *range(node.parallel, len(node.sizes))]), results=(new,))
        )
        reduced.update([new] if old in reduced else [])
        weight_only.update([new] if old in weight_only else [])
        for user, changed in moved.items():
            nodes[user] = changed or nodes[user]
        if needs_old_order:
            restored = View(new, new.shape).at([poly.loop(number).poly for number in order])
            function.nodes.append(elementwise(node.shape, restored, node.location, old))


def _following(load: Load, loops: range) -> list[int]:
    """The loops in the order in which a load has them in memory. Those that it lacks keep their places."""
    present = [number for number in loops if poly.loop(number) in load.loops]
    by_spacing = iter(sorted(present, key=lambda number: -idioms.spacing(load, poly.loop(number))))
    return [next(by_spacing) if number in present else number for number in loops]


def _with_reduction_order(node: Generic, main: Load) -> Generic:
    if idioms.reduced_term(node.body) is None:
        return node
    order = [*range(node.parallel), *_following(main, range(node.parallel, len(node.sizes)))]
    return node if order == sorted(order) else node.with_order(order)


def _column_loop(node: Generic, weight_only: set[Tensor], preferences: Preferences) -> int | None:
    """The parallel loop to vectorize a contraction or a window along."""
    if not node.is_reduction or not node.parallel:
        return None
    operands = idioms.factors(node.body)
    windows = [load for load in expr.loads(node.body) if idioms.sliding_loops(load, node.parallel)]
    parallel = {poly.loop(number) for number in range(node.parallel)}
    own = {
        load: (load.loops & parallel) - other.loops
        for load, other in zip(operands, operands[::-1])
        if load not in windows
    }
    if not windows and (not any(own.values()) or _only_scales(node, own, preferences)):
        return None

    def merit(number: int) -> tuple[float, int]:
        loop = poly.loop(number)
        filled = min(1, 2 * poly.estimate(node.sizes[number]) / preferences.lanes(node.results[0].type))
        owner = next((load for load, loops in own.items() if loop in loops), None)
        if owner:
            # The other operand is broadcast, so only this one needs packing. A weight or a plain matrix suits best.
            # Between two of those, take one that already lies along the loop.
            score = 8 + 2 * (owner.tensor in weight_only) + (len(own[owner]) == 1)
            return filled * score, number + node.parallel * (idioms.spacing(owner, loop) == 1)
        if not windows:
            return 0, number
        is_channel = loop not in idioms.sliding_loops(windows[0], node.parallel) and all(
            loop in e.loops for e in operands
        )
        return filled * (4 if is_channel else 2), -idioms.spacing(windows[0], loop)

    return max(range(node.parallel), key=merit)


def _only_scales(node: Generic, own: dict[Load, frozenset[poly.Atom]], preferences: Preferences) -> bool:
    """Whether one operand has no parallel loop to itself, and both lie along a loop that fills a vector.

    Such a sum, as of blocks times their scales, is best vectorized along that loop, with no transposing.
    """
    lanes = preferences.lanes(node.results[0].type)
    long_loops = [poly.loop(number) for number, size in enumerate(node.shape) if 2 * poly.estimate(size) >= lanes]
    return not all(own.values()) and any(all(idioms.spacing(load, loop) == 1 for load in own) for loop in long_loops)


def _read_permuted(user: Node, producer: Generic, new: Tensor, order: list[int]) -> Generic | None:
    def change(load: Load) -> Load:
        dims = [*order, *range(len(order), len(load.shape))]
        moved = Load(
            new, tuple(load.shape[d] for d in dims), tuple(load.index[d] for d in dims), load.padding, load.args
        )
        return moved.with_padding(dims.index(dim) for dim in load.padded_dims)

    return redirect(user, producer.results[0], producer.shape, change) if isinstance(user, Generic) else None
