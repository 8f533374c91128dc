"""Operators that write at positions given by data. Repeated positions are written in order."""

from collections.abc import Callable, Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Index, apply, compare, is_float, select
from stepwell.ir.loops.function import DISTINCT, SCATTER
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, element, scalar, with_item
from stepwell.to_linalg.ops.indexing import broadcast_shape, positions
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.reductions import around

_KINDS = {"add": "sum", "sum": "sum", "mean": "sum", "multiply": "prod", "prod": "prod", "amax": "max", "amin": "min"}


def scatter(op: Op, base: Array, where: Array, updates: Array, kind: str | None, distinct: bool = False) -> Array:
    """Update `[outer, position, inner]` arrays along the middle. `where` may have 1 for `outer` and for `inner`.

    `kind` is "sum", "prod", "max", "min", or None to replace. A position that is out of range is skipped. `distinct`
    promises that no other position occurs twice in a line, which spares a GPU from sorting them.
    """
    combiner = kind and dtypes.combine(
        kind, Accumulator(0, base.tensor.type), Accumulator(1, base.tensor.type), base.dtype
    )
    name = combiner.name if isinstance(combiner, Apply) else ""
    marks = {DISTINCT: True} if distinct or where.shape[1] == 1 else {}
    return op.opaque(SCATTER, [base, where, updates], [(base.shape, base.dtype)], combiner=name, **marks)[0]


def scatter_slice(op: Op, x: Array, source: Array, dim: int, first: Size, step: Size) -> Array:
    """An assignment to a slice, in the form that can be done in place."""
    where = op.map([1, source.shape[dim], 1], lambda index: _offset([first + step * index[1]], (1,)))
    updates = around(_converted(op, source, x.dtype), dim)
    return scatter(op, around(x, dim), where, updates, None, distinct=True).reshape(x.shape)


def _offset(index: Sequence[Size | Expr], shape: Shape) -> Expr:
    total: Expr = Index(0)
    for position, size in zip(index, shape):
        total = total * Index(size) + (position if isinstance(position, Expr) else Index(position))
    return apply("arith.index_cast", total, type="i64")


def _converted(op: Op, x: Array, dtype: str) -> Array:
    return x if x.dtype == dtype else op.map(x.shape, lambda index: x.at(index, dtype), dtype)


def _scatter_elements(op: Op, x: Array, dim: int, indices: Array) -> Callable[[Array, Operand, str | None], Array]:
    """Check the indices of `torch.scatter`, and return a function from a base, a source and a kind to the result."""
    x, indices, dim = x.reshape(x.shape or (1,)), indices.reshape(indices.shape or (1,)), x.axis(dim)
    position = positions(op, indices, x.shape[dim], "IndexError")
    lines_up = with_item(indices.shape, dim, 0) == with_item(x.shape, dim, 0)
    where = op.map(
        indices.shape,
        lambda i: _offset([position(i)], (1,)) if lines_up else _offset(with_item(i, dim, position(i)), x.shape),
    )

    def lines(array: Array) -> Array:
        return around(array, dim) if lines_up else array.reshape([1, poly.product(array.shape), 1])

    def run(base: Array, source: Operand, kind: str | None) -> Array:
        def value(index: Shape) -> Expr:
            return (
                source.at(index[: source.rank], base.dtype) if isinstance(source, Array) else scalar(source, base.dtype)
            )

        updates = op.map(indices.shape, value, base.dtype)
        return scatter(op, lines(base.reshape(x.shape)), lines(where), lines(updates), kind).reshape(op.shape)

    return run


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter_reduce(
    op: Op, x: Array, dim: int, indices: Array, source: Operand, how: str | None = None, include_self: bool = True
) -> Array:
    if indices.tensor.count == 0:
        return x
    run, kind = _scatter_elements(op, x, dim, indices), how and _KINDS[how]
    base = _converted(op, x, op.compute) if kind else x
    if kind and not include_self:
        base = run(base, dtypes.neutral(kind, base.dtype), None)
    total = run(base, source, kind)
    if how != "mean":
        return op.finish(total)
    count = run(op.map(x.shape, lambda _: scalar(int(include_self), "i64")), 1, "sum")

    def mean(index: Shape) -> Expr:
        dtype = op.compute if is_float(op.dtype) else "i64"
        terms = count.at(index, dtype)
        terms = select(compare("eq", terms, 0), 1, terms)
        quotient = apply("arith.divf" if is_float(dtype) else "arith.floordivsi", total.at(index, dtype), terms)
        return dtypes.convert(quotient, dtype, op.compute)

    return op.result(mean)


@lowers("scatter_add")
def scatter_add(op: Op, x: Array, dim: int, indices: Array, source: Array) -> Array:
    return scatter_reduce(op, x, dim, indices, source, "sum")


def index_put(op: Op, x: Array, indices: Sequence[Array | None], values: Operand, accumulate: bool) -> Array:
    chosen = {dim: array for dim, array in enumerate(indices) if array}
    first, dtype = min(chosen), op.compute if accumulate else op.dtype
    common = broadcast_shape(chosen.values())
    if x.tensor.count == 0 or 0 in common:
        return x
    # The indices' common shape stands where they do if they are adjacent, and first otherwise.
    before = list(range(first)) if max(chosen) - first < len(chosen) else []
    after = [dim for dim in range(x.rank) if dim not in before and dim not in chosen]
    order = [*before, *chosen, *after]
    outer, indexed, inner = (tuple(x.shape[dim] for dim in dims) for dims in (before, chosen, after))
    readers = [positions(op, array, x.shape[dim], "IndexError", wraps=True) for dim, array in chosen.items()]
    base, is_as_stored = x, order == sorted(order) and dtype == x.dtype
    if not is_as_stored:
        base = op.map(outer + indexed + inner, lambda i: x.at([i[order.index(d)] for d in range(x.rank)], dtype), dtype)
    where = op.map(common, lambda index: _offset([read(index) for read in readers], indexed))
    if isinstance(values, Array):
        values = values.reshape(values.shape[max(0, values.rank - len(outer + common + inner)) :])
    updates = op.map(outer + common + inner, lambda index: element(values, index, dtype), dtype)
    a, n, m, b = map(poly.product, (outer, indexed, common, inner))
    result = scatter(
        op, base.reshape([a, n, b]), where.reshape([1, m, 1]), updates.reshape([a, m, b]), "sum" if accumulate else None
    ).reshape(base.shape)
    return result if is_as_stored else op.result(lambda index: result.at([index[dim] for dim in order]))


def _max_pool_backward(rank: int) -> Callable[..., Array]:
    def lower(op: Op, gradient: Array, x: Array, *rest: Array) -> Array:
        def lines(array: Array) -> Array:
            return array.reshape([poly.product(array.shape[:-rank]), poly.product(array.shape[-rank:]), 1])

        zeros = op.map(x.shape, lambda _: scalar(0, op.compute))
        return op.finish(scatter(op, lines(zeros), lines(rest[-1]), lines(_converted(op, gradient, op.compute)), "sum"))

    return lower


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices_backward", f"adaptive_max_pool{_rank}d_backward")(_max_pool_backward(_rank))
