"""Replace a sort of which only the first few positions are read, or only one, by a selection of those.

%order = sort(%keys)              %best = rank(%keys)
%best = %order[:10]

The front ends spell `topk` and `median` so, which leaves every other target a plain sort to lower.
"""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load, Tensor
from stepwell.ir.loops.function import RANK, SORT, Function, Generic, Node, Opaque, View, elementwise

SHORT_LINE = 4  # so few keys are sorted sooner than they are counted into buckets


def select_ranks(function: Function) -> None:
    sorts = [node for node in function.nodes if isinstance(node, Opaque) and node.name == SORT]
    if not sorts:
        return
    users, returned = function.users(), function.returned()
    replacements: dict[Node, list[Node]] = {}
    for sort in sorts:
        readers = users[sort.results[0]]
        if len(readers) == 1 and isinstance(readers[0], Generic) and sort.results[0] not in returned:
            replacements[readers[0]] = _selection(sort, readers[0])
    function.nodes = [new for node in function.nodes for new in replacements.get(node) or [node]]
    function.drop_dead_nodes()


def _selection(sort: Opaque, reader: Generic) -> list[Node]:
    """Operations that give the reader's result without the sort, or none if it reads too much or anything else."""
    (keys,), load, (line, position, lane) = sort.operands, reader.body[0], poly.counters(3)
    outer, length, inner = keys.shape
    if not isinstance(load, Load) or load.tensor is not sort.results[0] or load.padding or load.shape != keys.shape:
        return []
    if reader.is_reduction or len(reader.body) != 1 or reader.shape[::2] != (outer, inner) or reader.parallel != 3:
        return []
    count, rank = reader.shape[1], load.index[1]
    if load.index[::2] != (line, lane) or 0 in reader.shape or poly.at_most(length, poly.maximum(count, SHORT_LINE)):
        return []
    # The selection passes over each line several times, so it wants the keys of a line side by side.
    lines = elementwise((outer, inner, length), keys.at([line, lane, position]), sort.location)
    nodes: list[Node] = [lines]
    operands = [View(lines.results[0], (outer * inner, length, 1))]
    if rank != position:
        if count != 1 or any(inner_load.tensor is load.tensor for inner_load in expr.loads(load.args)):
            return []
        if not load.args:
            wanted = expr.word(rank)
        elif rank == poly.operand(0).poly:
            wanted = expr.apply("arith.index_cast", load.args[0], type="i64")
        else:
            return []
        nodes.append(elementwise(reader.shape, wanted, reader.location))
        operands.append(View(nodes[-1].results[0], (outer * inner, 1, 1)))
    chosen = Tensor("i64", (outer * inner, count, 1))
    result = View(chosen, (outer, inner, count)).at([line, lane, position])
    return [
        *nodes,
        Opaque(RANK, tuple(operands), (chosen,), location=sort.location),
        elementwise(reader.shape, result, reader.location, reader.results[0]),
    ]
