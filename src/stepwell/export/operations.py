"""Write a function's operations in order, with control flow and the `stepwell` dialect in their StableHLO forms."""

from collections.abc import Callable

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.export.code import Array, Code, Region, compare, integers, loop, numbering, with_regions
from stepwell.export.grid import Grid
from stepwell.export.structured import combining, write_generic
from stepwell.export.windows import margins
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply
from stepwell.ir.loops.function import CALL, CHECK, IF, MEASURE, SCAN, SCATTER, SORT, WHILE, Function, Generic, Opaque
from stepwell.ir.mlir.context import source_line


def drop_checks(function: Function) -> None:
    """Remove a function's checks, since StableHLO cannot fail.

    What a check guards is safe without it, since indices are clamped where they are used.
    """
    function.nodes = [node for node in function.nodes if not (isinstance(node, Opaque) and node.name == CHECK)]
    for region in (region for node in function.nodes if isinstance(node, Opaque) for region in node.regions):
        drop_checks(region)
    function.drop_dead_nodes()


def write_body(code: Code, function: Function) -> list[Array]:
    for node in function.nodes:
        with node.location or ir.Location.current:
            results = write_generic(code, node) if isinstance(node, Generic) else _OPAQUE[node.name](code, node)
        code.tensors.update(zip(node.results, results))
    return [code.view(output) for output in function.outputs]


def _region(code: Code, function: Function) -> Callable[..., list[Array]]:
    def body(*arguments: Array) -> list[Array]:
        code.tensors.update(zip(function.inputs, arguments))
        return write_body(code, function)

    return body


def _if(code: Code, node: Opaque) -> list[Array]:
    results = [(result.type, result.shape) for result in node.results]
    branches = [Region([], _region(code, region)) for region in node.regions]
    return with_regions("if", [code.view(node.operands[0])], results, branches)


def _while(code: Code, node: Opaque) -> list[Array]:
    return loop(list(map(code.view, node.operands)), *(_region(code, region) for region in node.regions))


def _combiner(node: Opaque) -> Apply:
    type = node.results[0].type
    return Apply(node.attributes["combiner"].value, type, (Accumulator(0, type), Accumulator(1, type)), ())


def _scan(code: Code, node: Opaque) -> list[Array]:
    """Write a scan as a window that ends at each position, which is how XLA is given running totals."""
    (view,), combiner = node.operands, _combiner(node)
    x, neutral, length = code.view(view), idioms.identity(combiner), view.shape[1]
    assert neutral
    if not isinstance(length, int):  # a window's size cannot be open
        outer, end, inner, position = poly.counters(4)
        term = expr.select(expr.before(end, position), neutral, view.at([outer, position, inner]))
        update = expr.apply(combiner.name, combiner.args[0], term)
        return write_generic(code, Generic((*view.shape, length), 3, node.results, (update,), (neutral,)))
    if length <= 1:
        return [x]
    return with_regions(
        "reduce_window",
        [x, Grid(code, ()).evaluate(neutral).array],
        [(x.type, x.shape)],
        [combining(code, combiner)],
        window_dimensions=integers([1, length, 1]),
        padding=margins([(0, 0), (length - 1, 0), (0, 0)]),
    )


def _scatter(code: Code, node: Opaque) -> list[Array]:
    base, where, updates = map(code.view, node.operands)
    if 0 in (*base.shape, *updates.shape):
        return [base]
    shared = [dim for dim in (0, 2) if where.shape[dim] == 1]
    paired = [dim for dim in (0, 2) if dim not in shared]
    dims = sorted([1, *paired])
    numbers = numbering(
        "scatter",
        update_window_dims=shared,
        inserted_window_dims=[1],
        input_batching_dims=paired,
        scatter_indices_batching_dims=[dims.index(dim) for dim in paired],
        scatter_dims_to_operand_dims=[1],
        index_vector_dim=len(dims),
    )
    combiner = _combiner(node)
    return with_regions(
        "scatter",
        [base, code.reshape(where, [*(where.shape[dim] for dim in dims), 1]), updates],
        [(base.type, base.shape)],
        [combining(code, combiner) if combiner.name else Region([(base.type, ())] * 2, lambda old, new: [new])],
        scatter_dimension_numbers=numbers,
    )


def _sort(code: Code, node: Opaque) -> list[Array]:
    keys = code.view(node.operands[0])
    order = Region([("i64", ())] * 4, lambda a, b, *positions: [compare("lt", a, b)])
    results = [("i64", keys.shape)] * 2
    return with_regions("sort", [keys, code.iota(keys.shape, 1)], results, [order], dimension=1, is_stable=True)[1:]


def _measure(code: Code, node: Opaque) -> list[Array]:
    where = source_line(node.location) or "an unknown location"
    raise UnsupportedError(f"cannot export a size that depends on data as StableHLO, at {where}")


def _call(code: Code, node: Opaque) -> list[Array]:
    raise UnsupportedError("cannot export a generator's step as StableHLO")


_OPAQUE = {CALL: _call, IF: _if, WHILE: _while, SCAN: _scan, SCATTER: _scatter, SORT: _sort, MEASURE: _measure}
