"""Turn a write to a view, which is then written back, into a write to the tensor behind the view.

A framework spells `cache[1][rows] = x` so, and each of the three steps would be a pass over a whole layer:

%layer = %cache[1]                         %new = scatter(%cache, 1 * length + %rows, %x)
%changed = scatter(%layer, %rows, %x)
%new = scatter(%cache, [1], %changed)

The way back is a scatter to evenly spaced rows, or the transposition that undoes another.
"""

from stepwell.graph.move_scatter import is_worth_moving, move_scatter, row_width
from stepwell.ir.analysis.strided import Strided
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Apply, Index, Load, Tensor
from stepwell.ir.loops.function import (
    Function,
    Generic,
    Node,
    Opaque,
    View,
    as_scatter,
    copy_of,
    elementwise,
    viewed_by,
)
from stepwell.ir.loops.poly import Shape

Writes = list[tuple[Opaque, Strided]]  # scatters, each with the place of its operand in the tensor behind it


def write_through_views(function: Function) -> None:
    if not any(map(as_scatter, function.nodes)):
        return
    views = _Views(function)
    original, function.nodes = function.nodes, []
    for node in original:
        for new in views.rewritten(node) or [node]:
            views.append(new)
    function.drop_dead_nodes()


class _Views:
    """Records how the tensors seen so far derive from each other, by views and by scatters."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._producers: dict[Tensor, Node] = {}
        self._places: dict[Tensor, tuple[Tensor, Strided]] = {}

    def append(self, node: Node) -> None:
        self._function.nodes.append(node)
        self._producers.update(dict.fromkeys(node.results, node))
        if load := viewed_by(node):
            root, place = self._place(load.tensor)
            if inner := place.through(load, node.sizes):
                self._places[node.results[0]] = root, inner

    def _place(self, tensor: Tensor) -> tuple[Tensor, Strided]:
        """The tensor behind a chain of views, and where the last one lies in it."""
        return self._places.get(tensor) or (tensor, Strided.whole(tensor.count))

    def rewritten(self, node: Node) -> list[Node] | None:
        """The operations that replace one which writes a view back, or None for any other operation."""
        if (scatter := as_scatter(node)) and (rows := self._replaced_rows(scatter)):
            base, _, updates = scatter.operands
            writes = self._writes_within(rows, updates.shape, updates.tensor)
            return None if writes is None else _applied(writes, base.tensor, node)
        if not isinstance(node, Generic) or not (inverse := _inverse(node)):
            return None
        (load,) = node.loads
        if Strided.of(load.offset, node.sizes) == Strided.whole(load.tensor.count):
            return None
        tensor, has_scatter = load.tensor, False
        while producer := self._producers.get(tensor):
            if scatter := as_scatter(producer):
                tensor, has_scatter = scatter.operands[0].tensor, True
                continue
            if not _inverse(producer):
                break
            tensor = producer.inputs[0]
            part = View(tensor, node.shape).at(inverse.loads[0].index)
            writes = self._writes_within(part, inverse.sizes, load.tensor) if has_scatter else None
            if writes and is_worth_moving(self._function, [scatter for scatter, _ in writes], tensor):
                return _applied(writes, tensor, node)
        return None

    def _replaced_rows(self, scatter: Opaque) -> Load | None:
        """The load that reads the rows that a scatter replaces, if they are distinct and evenly spaced, or None."""
        base, where, _ = scatter.operands
        positions = self._producers.get(where.tensor)
        if scatter.attributes["combiner"].value or not isinstance(positions, Generic) or positions.is_reduction:
            return None
        value = positions.body[0]
        if not (isinstance(value, Apply) and value.name == "arith.index_cast" and isinstance(value.args[0], Index)):
            return None
        row, (outer, step, inner) = value.args[0].value, poly.counters(3)
        if not positions.shape == where.shape == (1, where.shape[1], 1) or poly.loops_in(row) - poly.loops_in(step):
            return None
        distance = poly.coefficient(row, poly.loop(1))
        is_distinct = where.shape[1] == 1 or (isinstance(distance, int) and distance != 0)
        return base.at([outer, row, inner]) if is_distinct else None

    def _writes_within(self, part: Load, sizes: Shape, source: Tensor) -> Writes | None:
        """The scatters that made `source` of the elements that `part` loads, or None if it came about otherwise."""
        root, behind = self._place(part.tensor)
        in_base, in_root = Strided.of(part.offset, sizes), behind.through(part, sizes)
        writes: Writes = []
        while in_base and in_root:
            if self._place(source) == (root, in_root):
                return writes[::-1]
            producer = self._producers.get(source)
            if producer and (scatter := as_scatter(producer)):
                writes.append((scatter, in_base))
                source = scatter.operands[0].tensor
            elif producer and (inverse := _inverse(producer)):
                in_base, in_root = (place.through(inverse.loads[0], inverse.sizes) for place in (in_base, in_root))
                source = producer.inputs[0]
            else:
                break
        return None


def _inverse(node: Node) -> Generic | None:
    """The operation that undoes a transposition, or None if the node does more than reorder dimensions."""
    load = viewed_by(node)
    if load is None:
        return None
    moving = {counter: size for counter, size in zip(poly.counters(len(node.sizes)), node.sizes) if size != 1}
    read = [(index, size) for index, size in zip(load.index, load.shape) if size != 1]
    if len(read) != len(moving) or dict(read) != moving:
        return None
    back = dict(zip((index for index, _ in read), poly.counters(len(read))))
    index = [back.get(counter, 0) for counter in poly.counters(len(node.sizes))]
    return elementwise([size for _, size in read], View(node.results[0], node.sizes).at(index))


def _applied(writes: Writes, base: Tensor, replaced: Node) -> list[Node]:
    """Operations that apply the writes to `base`, and give that as the result of `replaced`."""
    nodes: list[Node] = []
    for scatter, place in writes:
        width = row_width(scatter, [base.count, *place.row_multiples])
        nodes += move_scatter(scatter, base, width, place.in_rows(width).offset_of)
        base = nodes[-1].results[0]
    (result,) = replaced.results
    return [*nodes, copy_of(View(base, result.shape), replaced.location, result)]
