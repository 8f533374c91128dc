"""Operators whose results' sizes depend on data, and those that take boolean masks for indices."""

from collections.abc import Sequence
from dataclasses import replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, as_index, element, scalar
from stepwell.to_linalg.ops import indexing, scatter, sorting, views
from stepwell.to_linalg.ops.lowering import lowers


class Selection:
    """The elements of a mask that are set, in row-major order."""

    def __init__(self, op: Op, mask: Array) -> None:
        self._op, self._shape, self._length = op, mask.shape, poly.product(mask.shape)
        flat = mask.reshape([self._length])
        self._ones = op.map([1, self._length, 1], lambda i: dtypes.convert(flat.at(i[1:2], "i1"), "i1", "i64"))
        (self._running,) = op.opaque(SCAN, [self._ones], [(self._ones.shape, "i64")], combiner="arith.addi")
        self.count = op.reduce("sum", (), [self._length], "i64", lambda _, i: self._ones.at((0, *i, 0))).at(())

    def is_set(self, offset: Size) -> Expr:
        return self._ones.at((0, offset, 0), "i1")

    def rank(self, offset: Size) -> Expr:
        """How many elements are set up to this one, less one."""
        return self._running.at((0, offset, 0)) - 1

    def offsets(self, count: Size, fill: int = 0) -> Array:
        """The offsets of the first `count` elements that are set, with `fill` where there are fewer."""
        op = self._op
        ranks = op.map(self._ones.shape, lambda i: select(self.is_set(i[1]), self.rank(i[1]), -1))
        every = op.map(self._ones.shape, lambda i: scalar(i[1], "i64"))
        filled = op.map([1, count, 1], lambda _: scalar(fill, "i64"))
        return scatter.scatter(op, filled, ranks, every, None, distinct=True).reshape([count])

    def coordinates(self, offset: Expr) -> list[Expr]:
        def limit(size: Size) -> Expr:
            return scalar(poly.maximum(size, 1), "i64")

        pairs = zip(poly.strides(self._shape), self._shape)
        return [
            apply("arith.remui", apply("arith.divui", offset, limit(stride)), limit(size)) for stride, size in pairs
        ]


def _flat(op: Op, x: Operand, shape: Shape, dtype: str) -> Array:
    return op.map(shape, lambda index: element(x, index, dtype), dtype).reshape([poly.product(shape)])


def take(op: Op, x: Array, offsets: Array) -> Array:
    """Elements of a flat array, at offsets that are known to be in range."""
    return op.map(offsets.shape, lambda index: x.at([as_index(offsets.at(index))]), x.dtype)


@lowers("nonzero")
def nonzero(op: Op, x: Array) -> Array:
    chosen = Selection(op, x)
    control.bind(op, chosen.count, op.shape[0])
    offsets = chosen.offsets(op.shape[0])
    return op.result(lambda i: control.pick(i[1], chosen.coordinates(offsets.at(i[:1])) or [scalar(0, "i64")]))


@lowers("nonzero_static")
def nonzero_static(op: Op, x: Array, size: Size, fill: int) -> Array:
    chosen = Selection(op, x)
    offsets = chosen.offsets(size, fill=-1)

    def value(index: Shape) -> Expr:
        offset = offsets.at(index[:1])
        return select(compare("lt", offset, 0), fill, control.pick(index[1], chosen.coordinates(offset) or [offset]))

    return op.result(value)


@lowers("masked_select")
def masked_select(op: Op, x: Array, mask: Array) -> Array:
    shape = indexing.broadcast_shape([x, mask])
    chosen = Selection(op, _flat(op, mask, shape, "i1"))
    control.bind(op, chosen.count, op.shape[0])
    return take(op, _flat(op, x, shape, x.dtype), chosen.offsets(op.shape[0]))


@lowers("masked_scatter")
def masked_scatter(op: Op, x: Array, mask: Array, source: Array) -> Array:
    chosen, length = Selection(op, _flat(op, mask, op.shape, "i1")), poly.product(source.shape)
    x, source = _flat(op, x, op.shape, x.dtype), views.never_empty(op, source.reshape([length]), 0)
    op.check(
        (), lambda _: compare("le", chosen.count, scalar(length, "i64")), "RuntimeError", "the source is too short"
    )

    def value(index: Shape) -> Expr:
        is_set = chosen.is_set(index[0])
        return select(is_set, source.at([as_index(select(is_set, chosen.rank(index[0]), 0))]), x.at(index))

    return op.finish(op.map(x.shape, value, x.dtype))


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in ("i1", "u8")


def _without_masks(op: Op, indices: Sequence[Array | None], count: Size | None) -> list[Array | None]:
    """Replace each mask by the coordinates of its set elements, of which there are `count` if that is known."""
    plain: list[Array | None] = []
    for index in indices:
        if not index or not _is_mask(index):
            plain.append(index)
            continue
        chosen = Selection(op, index)
        count = control.bind(op, chosen.count, count)
        offsets = chosen.offsets(count)
        plain += [op.map([count], lambda i: chosen.coordinates(offsets.at(i))[dim]) for dim in range(index.rank)]
    return plain


def _last_common_dim(indices: Sequence[Array | None]) -> int:
    """The dimension of `x[indices]` along which masks list their elements."""
    chosen = [number for number, index in enumerate(indices) if index]
    start = chosen[0] if chosen[-1] - chosen[0] < len(chosen) else 0
    return start + max(1 if _is_mask(index) else index.rank for index in indices if index) - 1


@lowers("index.Tensor")
def index(op: Op, x: Array, indices: Sequence[Array | None]) -> Array:
    if any(map(_is_mask, indices)):
        indices = _without_masks(op, indices, op.shape[_last_common_dim(indices)])
    return indexing.index(op, x, indices, "IndexError")


@lowers("index_put", "_unsafe_index_put")
def index_put(op: Op, x: Array, indices: Sequence[Array | None], values: Operand, accumulate: bool) -> Array:
    chosen = [index for index in indices if index]
    if any(map(_is_mask, chosen)):
        rank = x.rank - sum(index.rank if _is_mask(index) else 1 for index in chosen)
        rank += max(1 if _is_mask(index) else index.rank for index in chosen)
        from_end, shape = rank - _last_common_dim(indices), values.shape if isinstance(values, Array) else ()
        if len(chosen) == 1 and all(size == 1 for size in shape[: max(0, len(shape) - from_end + 1)]):
            return _masked_put(op, x, chosen[0], list(indices).index(chosen[0]), values, accumulate)
        sizes = [
            *shape[-from_end:][: len(shape) >= from_end],
            *(s for i in chosen if not _is_mask(i) for s in i.shape[-1:]),
        ]
        indices = _without_masks(op, indices, next((size for size in sizes if size != 1), None))
    return scatter.index_put(op, x, indices, values, accumulate)


def _masked_put(op: Op, x: Array, mask: Array, first: int, values: Operand, accumulate: bool) -> Array:
    """Write the same values wherever one mask is set. That needs no size that depends on the mask."""
    end = first + mask.rank
    if isinstance(values, Array):
        values = values.reshape(values.shape[max(0, values.rank - (x.rank - end)) :])

    def chosen(index: Shape) -> Expr:
        old, new = x.at(index, op.compute), element(values, index[end:], op.compute)
        return select(mask.at(index[first:end], "i1"), dtypes.add(old, new) if accumulate else new, old)

    return op.result(chosen)


@lowers("slice.Tensor")
def slice_(op: Op, x: Array, dim: int, start: Size | None, end: Size | None, step: Size) -> Array:
    """Slice an array, and give its length to the symbol that tracing may have made for it.

    Tracing makes such a symbol if it cannot tell on which side of the ends a bound lies.
    """
    size = x.shape[dim]
    if control.is_pending(op, op.shape[dim]):
        first, last = (
            poly.minimum(views.slice_start(bound, size), size) for bound in (start, size if end is None else end)
        )
        control.bind(op, poly.ceil_div(poly.maximum(last - first, 0), step), op.shape[dim])
    return views.slice_(op, x, dim, start, step)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(op: Op, repeats: Array, size: Size | None) -> Array:
    repeats = repeats.reshape([poly.product(repeats.shape)])
    op.check(repeats.shape, lambda i: compare("ge", repeats.at(i, "i64"), 0), "RuntimeError", "a repeat is negative")
    control.bind(op, op.reduce("sum", (), repeats.shape, "i64", lambda _, i: repeats.at(i, "i64")).at(()), op.shape[0])
    wide = op.map([1, *repeats.shape, 1], lambda index: repeats.at(index[1:2], "i64"))
    (ends,) = op.opaque(SCAN, [wide], [(wide.shape, "i64")], combiner="arith.addi")
    every = op.map(op.shape, lambda index: scalar(index[0], "i64"))
    return sorting.search_sorted(op, ends.reshape(repeats.shape), every, False, True, None, None)


def _histogram(op: Op, bins: Array, weights: Operand, count: Size, dtype: str) -> Array:
    line = (1, bins.shape[0], 1)
    zeros, terms = op.map([1, count, 1], lambda _: scalar(0, dtype)), _flat(op, weights, bins.shape, dtype)
    return scatter.scatter(op, zeros, bins.reshape(line), terms.reshape(line), "sum").reshape([count])


@lowers("bincount")
def bincount(op: Op, x: Array, weights: Array | None, least: Size) -> Array:
    bins = _flat(op, x, x.shape, "i64")
    message = "a bin is negative or too large"
    op.check(
        x.shape, lambda i: compare("ge", bins.at(i), 0) & compare("lt", bins.at(i), 2**62), "RuntimeError", message
    )
    if weights and weights.shape != x.shape:
        given, needed = (scalar(poly.product(array.shape), "i64") for array in (weights, x))
        op.check(
            (), lambda _: compare("eq", given, needed), "RuntimeError", "there is not one weight for each bin number"
        )
    top = op.reduce("max", (), x.shape, "i64", lambda _, index: bins.at(index) + 1)
    control.bind(op, apply("arith.maxsi", top.at(()), scalar(least, "i64")), op.shape[0])
    return _histogram(op, bins, weights or 1, op.shape[0], op.dtype)


def runs(op: Op, starts: Array, count: Size | None) -> tuple[Array, Array, Array]:
    """Given flags for the elements that start a run: where each starts, each element's run, and each run's length."""
    chosen = Selection(op, starts)
    count = control.bind(op, chosen.count, count)
    run = op.map(starts.shape, lambda index: chosen.rank(index[0]))
    return chosen.offsets(count), run, _histogram(op, run, 1, count, "i64")


def _unique(op: Op, x: Array, order: Array | None) -> tuple[Array, ...]:
    dtype = dtypes.widened(x.dtype)

    def starts(index: Shape) -> Expr:
        return expr.before(index[0], 1) | compare("ne", x.at(index, dtype), x.padded([index[0] - 1], [0], dtype=dtype))

    first, run, lengths = runs(op, op.map(x.shape, starts), op.shape[0])
    if order:
        line = (1, x.shape[0], 1)
        run = scatter.scatter(op, run.reshape(line), order.reshape(line), run.reshape(line), None, distinct=True)
    # What was not asked for is empty.
    others = (
        op.result(lambda _: scalar(0, "i64"), number) if 0 in op.results[number][0] else op.finish(array, number)
        for number, array in enumerate((run, lengths), 1)
    )
    return take(op, x, first), *others


@lowers("_unique2")
def unique(op: Op, x: Array, *options: bool) -> tuple[Array, ...]:
    flat = x.reshape([poly.product(x.shape)])
    return _unique(op, *sorting.sort(replace(op, results=[(flat.shape, x.dtype), (flat.shape, "i64")]), flat, 0, False))


@lowers("unique_consecutive")
def unique_consecutive(op: Op, x: Array, *options: bool | None) -> tuple[Array, ...]:
    return _unique(op, x.reshape([poly.product(x.shape)]), None)
