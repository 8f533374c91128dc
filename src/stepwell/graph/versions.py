"""Give a product or an attention with an open number of rows a second version, for when there is just one.

%y = stepwell.launch @contraction_0(%n, %x, %w)        %y = scf.if (%n == 1) { stepwell.launch @contraction_7(%x, %w) }
                                                            else { stepwell.launch @contraction_0(%n, %x, %w) }

No one schedule suits both: many rows want a tall register tile, and one row only to stream its other operand. Both
versions read the same packed weights, since this comes after `prepare` is split off.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from stepwell.graph.outline import with_shapes
from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import Attention
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import IF, REGION, Function, Generic, Node, Opaque, View
from stepwell.ir.loops.poly import Atom, Size

LEAST_ELEMENTS = 4096  # of the operand that all rows share: a smaller product is over before a tall tile costs anything


def add_versions(function: Function, groups: Mapping[Node, Sequence[Node]], finish: Callable[[Function], None]) -> None:
    """`groups` has the operations of each launch in an outlined function. `finish` optimizes and outlines a version."""
    nodes: list[Node] = []
    lengths = _convolved_sizes(node for group in groups.values() for node in group)
    # Neighbours with one input share a branch, in which they may become one kernel.
    for key, run in itertools.groupby(function.nodes, lambda node: _open_rows(groups.get(node, ()))):
        launches = list(run)
        if key is None or not lengths.isdisjoint(poly.variables(key[0])):
            nodes += launches
            continue
        rows, _ = key
        location, results = launches[0].location, tuple(result for launch in launches for result in launch.results)
        operations = [node for launch in launches for node in groups[launch]]
        for_one_row = _specialized(operations, results, dict.fromkeys(_factors(rows), 1))
        finish(for_one_row)
        for_any = Function(REGION, nodes=launches, outputs=[View(result, result.shape) for result in results])
        branches = tuple(_as_branch(version, results, rows) for version in (for_one_row, for_any))
        nodes.append(Opaque(IF, (), results, (rows,), location=location, regions=branches))
    function.nodes = nodes


def _convolved_sizes(nodes: Iterable[Node]) -> set[Atom]:
    """The open sizes along which a dense convolution slides. Those of an image or a signal are hardly ever 1."""
    sizes: set[Atom] = set()
    for node in (node for node in nodes if isinstance(node, Generic) and node.parallel):
        operands = idioms.factors(node.body)
        if not all(poly.loop(node.parallel - 1) in load.loops for load in operands):
            for loop in (loop for load in operands for loop in idioms.sliding_loops(load, node.parallel)):
                sizes |= poly.variables(node.sizes[loop.number])
    return sizes


def _factors(size: Size) -> tuple[Atom, ...]:
    """The open sizes of which a size is the product, if it is no more than that and each of them may be 1."""
    (monomial, scale), *others = poly.terms(size).items() or [((), 0)]
    may_be_one = all(atom.kind in ("symbol", "min", "max") and 0 <= atom.low <= 1 <= atom.high for atom in monomial)
    return monomial if may_be_one and scale == 1 and not others else ()


def _open_rows(group: Sequence[Node]) -> tuple[Size, Tensor] | None:
    """For a group that is worth a version for one row: its rows, and the tensor that holds them. Otherwise None."""
    products = [node for node in group if isinstance(node, Generic) and node.parallel and idioms.factors(node.body)]
    if not products or all(isinstance(size, int) for size in products[0].shape):
        return None
    if attention := Attention.in_kernel(Function("kernel", nodes=[*group])):
        rows = attention.query_count
        keys = poly.substitute(attention.nest.sizes[-1], dict.fromkeys(_factors(rows), 1))
        return (rows, products[0].results[0]) if _factors(rows) and keys != 1 else None
    product = products[0]
    operands, column = idioms.factors(product.body), poly.loop(product.parallel - 1)
    other, shared = sorted(operands, key=lambda load: column in load.loops)
    if (
        column in other.loops
        or column not in shared.loops
        or any(idioms.sliding_loops(load, product.parallel) for load in operands)
    ):
        return None
    rows = poly.product(size for number, size in enumerate(product.shape) if poly.loop(number) not in shared.loops)
    is_large = isinstance(shared.tensor.count, int) and shared.tensor.count >= LEAST_ELEMENTS
    return (rows, other.tensor) if is_large and _factors(rows) else None


def _specialized(group: Sequence[Node], results: Sequence[Tensor], binding: poly.Binding) -> Function:
    """A group's operations for some values of its sizes. They read the same tensors, and make new ones."""
    made = {
        old: Tensor(old.type, tuple(poly.substitute(size, binding) for size in old.shape))
        for node in group
        for old in node.results
    }
    outputs = [View(made[result], made[result].shape) for result in results]
    return Function(REGION, nodes=[with_shapes(node, made, binding) for node in group], outputs=outputs)


def _as_branch(version: Function, results: Sequence[Tensor], rows: Size) -> Function:
    """Launches as a branch whose outputs have the open shapes of some results, so that they can share their memory.

    Only the version for one row has other tensors. They are empty if there are more rows, and so take no memory.
    """
    outputs = {view.tensor: Tensor(result.type, result.shape) for view, result in zip(version.outputs, results)}
    is_taken = poly.minimum(poly.maximum(2 - rows, 0), 1)
    renamed = {tensor: Tensor(tensor.type, (is_taken, *tensor.shape)) for tensor in version.made()} | outputs
    nodes: list[Node] = []
    for launch in version.nodes:
        assert isinstance(launch, Opaque)
        operands = (
            View(renamed[v.tensor], renamed[v.tensor].shape) if v.tensor in renamed else v for v in launch.operands
        )
        nodes.append(replace(launch, operands=tuple(operands), results=tuple(map(renamed.__getitem__, launch.results))))
    return Function(
        REGION, nodes=nodes, outputs=[View(tensor, tensor.shape) for tensor in outputs.values()], is_branch=True
    )
