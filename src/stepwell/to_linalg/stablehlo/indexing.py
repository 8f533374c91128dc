"""Reads and writes at positions given by data. Out of range, a scatter is dropped and the others are clamped."""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, compare, select
from stepwell.ir.loops.function import SCATTER
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control
from stepwell.to_linalg.builder.constants import known
from stepwell.to_linalg.builder.op import Array, Op, as_index, scalar
from stepwell.to_linalg.ops.reductions import around
from stepwell.to_linalg.stablehlo.lowering import Node, lowers, others, placed
from stepwell.to_linalg.stablehlo.reductions import plain_combiner
from stepwell.to_linalg.stablehlo.views import Sizes, clamped, moved


def _start(op: Node, start: Array, size: Size, length: Size) -> Size | Expr:
    """Where a slice begins, as an i64 if it depends on data."""
    op.require(expr.before(length, size + 1))
    if size == length:
        return 0
    values = known(op, start)
    return poly.minimum(poly.maximum(values[0], 0), size - length) if values else clamped(start, (), size - length)


@lowers("dynamic_slice")
def dynamic_slice(op: Node, x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    firsts = [_start(op, *parts) for parts in zip(starts, x.shape, slice_sizes)]
    return op.map(slice_sizes, lambda index: x.at(list(map(moved, firsts, index))), x.dtype)


@lowers("dynamic_update_slice")
def dynamic_update_slice(op: Node, x: Array, update: Array, *starts: Array) -> Array:
    """Write a slice as a scatter of rows, which a loop can do in place."""
    partial = [dim for dim in range(x.rank) if x.shape[dim] != update.shape[dim]]
    if not partial or 0 in update.shape:
        return x if partial else update
    firsts = [scalar(_start(op, *parts), "i64") for parts in zip(starts, x.shape, update.shape)]
    first, end = partial[0], partial[-1] + 1

    def lines(array: Array) -> Array:
        return around(
            array.reshape([*array.shape[:first], poly.product(array.shape[first:end]), *array.shape[end:]]), first
        )

    def row(index: Shape) -> Expr:
        return _offset([start + scalar(i, "i64") for start, i in zip(firsts[first:], index)], x.shape[first:end])

    where = op.map(update.shape[first:end], row).reshape([1, lines(update).shape[1], 1])
    return op.opaque(SCATTER, [lines(x), where, lines(update)], [(lines(x).shape, x.dtype)], combiner="")[0].reshape(
        x.shape
    )


def _offset(position: Sequence[Expr], shape: Shape) -> Expr:
    terms = [i * scalar(stride, "i64") for i, stride in zip(position, poly.strides(shape))]
    return sum(terms[1:], terms[0]) if terms else scalar(0, "i64")


def _vectors(indices: Array, dim: int) -> Array:
    return indices.reshape([*indices.shape, 1]) if dim == indices.rank else indices


@lowers("gather", "dynamic_gather")
def gather(op: Node, x: Array, indices: Array, slice_sizes: Sizes, *, dimension_numbers: Any) -> Array:
    dims, lengths = dimension_numbers, op.sizes(slice_sizes)
    indices, along = _vectors(indices, dims.index_vector_dim), dims.index_vector_dim
    sliced = others(x.rank, dims.collapsed_slice_dims, dims.operand_batching_dims)
    batch = others(indices.rank, [along])
    order = [*dims.offset_dims, *others(len(sliced) + len(batch), dims.offset_dims)]
    shape = placed(order, [*(lengths[dim] for dim in sliced), *(indices.shape[dim] for dim in batch)])
    if 0 in x.shape:
        return op.map(shape, lambda _: scalar(0, x.dtype), x.dtype)
    reach = [lengths[dim] if dim in sliced else 1 for dim in range(x.rank)]
    for dim in others(x.rank, dims.operand_batching_dims):
        op.require(expr.before(poly.product(shape), 1) | expr.before(reach[dim], x.shape[dim] + 1))

    def value(index: Shape) -> Expr:
        inside, which = ([index[dim] for dim in part] for part in (order[: len(sliced)], order[len(sliced) :]))
        offsets = dict(zip(sliced, inside))
        offsets |= {
            d: which[batch.index(b)] for d, b in zip(dims.operand_batching_dims, dims.start_indices_batching_dims)
        }
        starts = {
            dim: clamped(indices, [*which[:along], number, *which[along:]], x.shape[dim] - reach[dim])
            for number, dim in enumerate(dims.start_index_map)
            if x.shape[dim] != reach[dim]
        }
        return x.at([moved(starts.get(dim, 0), offsets.get(dim, 0)) for dim in range(x.rank)])

    return op.map(shape, value, x.dtype)


@lowers("scatter")
def scatter(op: Node, *operands: Array, scatter_dimension_numbers: Any, unique_indices: bool = False) -> list[Array]:
    """Lower a scatter. As in XLA, a window that lies partly outside is dropped whole."""
    dims, count = scatter_dimension_numbers, len(operands) // 2
    inputs, updates, along = operands[:count], operands[count + 1 :], dims.index_vector_dim
    indices, shape = _vectors(operands[count], along), op.common(*(x.shape for x in inputs))
    extent, batch = op.common(*(x.shape for x in updates)), others(indices.rank, [along])
    if 0 in shape or 0 in extent:
        return list(inputs)
    windows = dict(
        zip(others(len(shape), dims.inserted_window_dims, dims.input_batching_dims), dims.update_window_dims)
    )
    scattered = others(len(extent), dims.update_window_dims)
    op.common([extent[dim] for dim in scattered], [indices.shape[dim] for dim in batch])
    # The last dimensions, which every window covers whole, are moved a row at a time.
    rank, outer = len(shape), len(extent)
    while outer and windows.get(rank - 1) == outer - 1 and shape[rank - 1] == extent[outer - 1]:
        rank, outer = rank - 1, outer - 1

    def row(index: Shape) -> Expr:
        which = [index[dim] for dim in scattered]
        offsets = {dim: index[window_dim] for dim, window_dim in windows.items() if dim < rank}
        offsets |= {
            d: which[batch.index(b)] for d, b in zip(dims.input_batching_dims, dims.scatter_indices_batching_dims)
        }
        position, inside = [scalar(offsets.get(dim, 0), "i64") for dim in range(len(shape))], scalar(True, "i1")
        for number, dim in enumerate(dims.scattered_dims_to_operand_dims):
            start = indices.at([*which[:along], number, *which[along:]], "i64")
            last_start = scalar(shape[dim] - (extent[windows[dim]] if dim in windows else 1), "i64")
            inside &= compare("ge", start, 0) & compare("le", start, last_start)
            position[dim] += start
        return select(inside, _offset(position[:rank], shape[:rank]), -1)

    def rows(x: Array, sizes: Shape, leading: int) -> Array:
        return op.conform(x, sizes).reshape([poly.product(sizes[:leading]), poly.product(sizes[leading:])])

    where = op.map(extent[:outer], row)
    bases, values = [rows(x, shape, rank) for x in inputs], [rows(x, extent, outer) for x in updates]
    is_unique = unique_indices or all(extent[dim] == 1 for dim in scattered)
    results = combine_at(op, bases, where, values, is_unique=is_unique)
    return [result.reshape(shape) for result in results]


def combine_at(
    op: Node, bases: Sequence[Array], where: Array, updates: Sequence[Array], region: int = 0, is_unique: bool = False
) -> list[Array]:
    """Combine rows of matrices, in order, into the rows that `where` gives. A row of -1 is skipped.

    `is_unique` says that no row is given twice.
    """
    (count, width), types = updates[0].shape, [dtype for _, dtype in op.results]
    where = where.reshape([count])

    def write(inner: Op, base: Array, rows: Array, values: Array, combiner: str = "") -> Array:
        lines = [base.reshape([1, *base.shape]), rows.reshape([1, *rows.shape, 1]), values.reshape([1, *values.shape])]
        return inner.opaque(SCATTER, lines, [(lines[0].shape, base.dtype)], combiner=combiner)[0].reshape(base.shape)

    combine = plain_combiner(op, region)
    if combine and is_unique and op.compute != op.dtype == bases[0].dtype and poly.at_most(1, bases[0].shape[0]):
        # Each element is rounded once anyway, so only the rows that change need be widened.
        def total(index: Shape) -> Expr:
            old = bases[0].at([as_index(clamped(where, index[:1], bases[0].shape[0] - 1)), index[1]], op.compute)
            return combine(old, updates[0].at(index, op.compute))

        return [write(op, bases[0], where, op.rounded(op.map([count, width], total, op.compute), op.dtype))]
    if combine:
        base, values = op.rounded(bases[0], op.compute), op.rounded(updates[0], op.compute)
        operation = combine(*(Accumulator(number, base.tensor.type) for number in range(2)))
        assert isinstance(operation, Apply)
        return [op.rounded(write(op, base, where, values, operation.name), op.dtype)]
    bases, updates = ([op.rounded(x, dtype) for x, dtype in zip(arrays, types)] for arrays in (bases, updates))
    if list(op.regions[region].passes) == list(range(len(bases), 2 * len(bases))):
        return [write(op, base, where, values) for base, values in zip(bases, updates)]
    function = op.on_scalars(*types, *types, number=region)

    def test(inner: Op, done: Array, *state: Array) -> list[Array]:
        is_left = compare("lt", done.at(()), scalar(count, "i64"))
        return [inner.map((), lambda _: is_left & expr.before(0, bases[0].shape[0]))]

    def step(inner: Op, done: Array, *state: Array) -> list[Array]:
        number = as_index(done.at(()))
        row = inner.map([1], lambda _: where.at([number]))
        target = as_index(clamped(row, [0], bases[0].shape[0] - 1))

        def combined(index: Shape) -> Sequence[Expr]:
            return function(*(x.at([target, index[1]]) for x in state), *(x.at([number, index[1]]) for x in updates))

        values = [inner.map([1, width], lambda index: combined(index)[n], dtype) for n, dtype in enumerate(types)]
        return [inner.map((), lambda _: done.at(()) + 1), *(write(inner, x, row, new) for x, new in zip(state, values))]

    return control.loop(op, [op.map((), lambda _: scalar(0, "i64")), *bases], test, step)[1:]
