"""Sort in n log n: each block sorts a run of keys in shared memory, and each further launch merges pairs of runs.

%order = sort(%keys)        %runs = sort_runs(%keys) {run = 1152}
                            %runs = merge(length - 1152, %runs) {half = 0}
                            %runs = merge(length - 2304, %runs) {half = 1}
                            %order = %runs[0]

`%runs` has two halves, and a merge reads one and writes the other. An open length gets the merges that its upper bound
needs. Those that a call does not need have no blocks, and so are not launched.
"""

from stepwell.graph.many_blocks.parts import longest
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import IN_PLACE, MERGE, SORT, SORT_RUNS, Function, Node, Opaque, View, elementwise

# Nine keys for each of 128 threads: an odd number spreads them over the banks of shared memory, and with their
# positions they fit the 16 KiB that every device has.
RUN = 1152
SHORT_LINE = 16  # so few keys are ranked sooner by counting, which is what a plain sort does
LONGEST_OPEN = 2**31  # with open sizes a GPU's indices have 32 bits


def merge_sorts(function: Function) -> None:
    function.nodes = [
        new
        for node in function.nodes
        for new in (by_merging(node) if isinstance(node, Opaque) and node.name == SORT else [node])
    ]


def merge_count(length: int) -> int:
    """How often the runs of a line must be merged in pairs."""
    return ((length - 1) // RUN).bit_length()


def by_merging(sort: Opaque) -> list[Node]:
    """The operations that compute a sort. That is the sort alone if its lines are short."""
    (keys,) = sort.operands
    outer, length, inner = keys.shape
    if longest(length) <= SHORT_LINE or 0 in keys.shape:
        return [sort]
    merges = merge_count(length if isinstance(length, int) else int(min(longest(length), LONGEST_OPEN)))
    # The positions of each half, and then the keys of each. With nothing to merge, only the first is needed.
    shape = (4 if merges else 1, outer * inner, length)
    nodes: list[Node] = [Opaque(SORT_RUNS, (keys,), (Tensor("i64", shape),), (), {"run": RUN}, sort.location)]
    last_half: poly.Size = 0
    for number in range(merges):
        beyond = poly.maximum(length - (RUN << number), 0)
        runs, attributes = View(nodes[-1].results[0], shape), {"run": RUN, "half": number % 2, IN_PLACE: True}
        nodes.append(Opaque(MERGE, (runs,), (Tensor("i64", shape),), (beyond,), attributes, sort.location))
        last_half += poly.minimum(beyond, 1) * (-1) ** number
    line, position, lane = poly.counters(3)
    # As one extremum, the whole sum is one symbol of the kernel.
    index = [poly.maximum(last_half, 0), line, lane, position]
    order = View(nodes[-1].results[0], (shape[0], outer, inner, length)).at(index)
    return [*nodes, elementwise(keys.shape, order, sort.location, sort.results[0])]
