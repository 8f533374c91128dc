"""Sliding windows: pooling, its gradient, and the running totals that are written as windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, compare, select
from stepwell.ir.loops.function import SCAN
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, as_index, scalar, with_item
from stepwell.to_linalg.ops.reductions import around
from stepwell.to_linalg.stablehlo.indexing import combine_at
from stepwell.to_linalg.stablehlo.lowering import Node, lowers
from stepwell.to_linalg.stablehlo.reductions import fold, plain_combiner
from stepwell.to_linalg.stablehlo.views import Sizes, dilated, padded


@dataclass(frozen=True)
class Window:
    """The windows of an operation. Each field has an item for each of `dims`."""

    dims: Sequence[int]
    size: Shape
    strides: Shape
    base_dilations: Shape
    dilations: Shape
    low: Shape
    high: Shape

    @classmethod
    def of(
        cls, op: Node, dims: Sequence[int], size: Sizes, strides: Sizes, base: Sizes, dilations: Sizes, padding: Sizes
    ) -> Self:
        steps = (op.sizes(given, 1) or (1,) * len(dims) for given in (strides, base, dilations))
        edges = op.sizes(padding, -(2**62)) or (0,) * 2 * len(dims)
        return cls(dims, op.sizes(size), *steps, edges[::2], edges[1::2])  # type: ignore[call-arg]

    @property
    def padded_dims(self) -> list[int]:
        return [dim for dim, low, high in zip(self.dims, self.low, self.high) if low != 0 or high != 0]

    def counts(self, x: Array) -> Shape:
        """How many windows fit along each dimension."""
        return tuple(
            poly.maximum((low + dilated(x.shape[dim], base) + high - dilated(size, dilation)) // stride + 1, 0)
            for dim, size, stride, base, dilation, low, high in zip(*vars(self).values())
        )

    def spread(self, op: Node, x: Array, fill: Expr) -> Array:
        """The operand, with its base dilation applied."""
        by, none = dict(zip(self.dims, self.base_dilations)), (0,) * x.rank
        return (
            x
            if set(by.values()) <= {1}
            else padded(op, x, fill, none, none, tuple(by.get(d, 1) for d in range(x.rank)))
        )

    def position(self, index: Sequence[Size], taps: Sequence[Size]) -> list[Size]:
        parts = zip(index, taps, self.strides, self.dilations, self.low)
        return [i * stride + tap * dilation - low for i, tap, stride, dilation, low in parts]

    def inside(self, position: Sequence[Size], shape: Shape) -> Expr:
        result = expr.const(1, "i1")
        for dim in self.padded_dims:
            result &= expr.in_bounds(position[dim], shape[dim])
        return result

    def running(self, shape: Shape) -> tuple[int, bool] | None:
        """Recognise a running total, whose windows are all that comes before an element, or all that comes after it.

        Return its dimension and whether it runs backward, or None for any other windows.
        """
        moving = [dim for dim in self.dims if (self.size[dim], self.low[dim], self.high[dim]) != (1, 0, 0)]
        if len(moving) != 1 or {*self.strides, *self.base_dilations, *self.dilations} != {1}:
            return None
        dim, rest = moving[0], shape[moving[0]] - 1
        fits = self.size[dim] == shape[dim] and (self.low[dim], self.high[dim]) in ((rest, 0), (0, rest))
        return (dim, self.low[dim] == 0) if fits else None


def _reduce_window(op: Node, operands: Sequence[Array], *geometry: Sizes) -> list[Array]:
    inputs, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape = op.common(*(x.shape for x in inputs))
    window = Window.of(op, range(len(shape)), *geometry)
    if running := window.running(shape):
        return _running_totals(op, [op.conform(x, shape) for x in inputs], starts, *running)
    sources = [window.spread(op, x, op.read(start)) for x, start in zip(inputs, starts)]

    def term(number: int, index: Shape, taps: Shape, dtype: str) -> Expr:
        position, x, fill = window.position(index, taps), sources[number], op.read(starts[number])
        if isinstance(fill, Const):
            return x.padded(position, window.padded_dims, fill.value, dtype)
        return dtypes.convert(
            select(window.inside(position, x.shape), x.padded(position, window.padded_dims), fill), x.dtype, dtype
        )

    return fold(op, window.counts(inputs[0]), window.size, starts, term)


@lowers("reduce_window")
def reduce_window(
    op: Node,
    *operands: Array,
    window_dimensions: Sizes,
    window_strides: Sizes = (),
    base_dilations: Sizes = (),
    window_dilations: Sizes = (),
    padding: Sizes = (),
) -> list[Array]:
    return _reduce_window(op, operands, window_dimensions, window_strides, base_dilations, window_dilations, padding)


lowers("dynamic_reduce_window")(lambda op, *operands: _reduce_window(op, operands[:-5], *operands[-5:]))


def _running_totals(
    op: Node, inputs: Sequence[Array], starts: Sequence[Array], dim: int, backward: bool
) -> list[Array]:
    combine, shape = plain_combiner(op), inputs[0].shape
    types = [op.compute] if combine else [dtype for _, dtype in op.results]

    def turned(x: Array, dtype: str) -> Array:
        return op.map(x.shape, lambda i: x.at(with_item(i, 1, shape[dim] - 1 - i[1]) if backward else i, dtype), dtype)

    terms = [turned(around(x, dim), dtype) for x, dtype in zip(inputs, types)]
    function = (lambda a, b: (combine(a, b),)) if combine else op.on_scalars(*types, *types)
    if combine:
        step = combine(*(Accumulator(number, terms[0].tensor.type) for number in range(2)))
        assert isinstance(step, Apply)
        totals = op.opaque(SCAN, terms, [(terms[0].shape, op.compute)], combiner=step.name)
    else:
        totals = _doubling(op, terms, function)
    firsts = [op.read(start, (), dtype) for start, dtype in zip(starts, types)]
    results = (
        op.map(totals[0].shape, lambda i: function(*firsts, *(x.at(i) for x in totals))[number], dtype)
        for number, dtype in enumerate(types)
    )
    return [turned(x, dtype).reshape(shape) for x, (_, dtype) in zip(results, op.results)]


def _doubling(op: Node, terms: Sequence[Array], function: Callable[..., Sequence[Expr]]) -> list[Array]:
    """Running totals by any associative function: each round joins every total to that twice as far back."""
    shape = terms[0].shape

    def test(inner: Op, reach: Array, *totals: Array) -> list[Array]:
        return [inner.map((), lambda _: compare("lt", reach.at(()), scalar(shape[1], "i64")))]

    def step(inner: Op, reach: Array, *totals: Array) -> list[Array]:
        def joined(index: Shape, number: int) -> Expr:
            back = scalar(index[1], "i64") - reach.at(())
            earlier = with_item(index, 1, as_index(dtypes.extremum("max", back, back.like(0), "i64")))
            value = function(*(x.at(earlier) for x in totals), *(x.at(index) for x in totals))[number]
            return select(compare("lt", back, 0), totals[number].at(index), value)

        doubled = inner.map((), lambda _: reach.at(()) * 2)
        return [doubled, *(inner.map(shape, lambda i: joined(i, n), x.dtype) for n, x in enumerate(totals))]

    return control.loop(op, [op.map((), lambda _: scalar(1, "i64")), *terms], test, step)[1:]


@lowers("select_and_scatter")
def select_and_scatter(
    op: Node,
    x: Array,
    source: Array,
    start: Array,
    *,
    window_dimensions: Sizes,
    window_strides: Sizes = (),
    padding: Sizes = (),
) -> Array:
    """Send each window's element of `source` to the position that the first region prefers, never to the padding."""
    window = Window.of(op, range(x.rank), window_dimensions, window_strides, (), (), padding)
    shape, keeps = op.common(window.counts(x), source.shape), op.on_scalars(x.dtype, x.dtype)

    def step(index: Shape, taps: Shape, best: Expr, where: Expr) -> list[Expr]:
        position = window.position(index, taps)
        value = x.padded(position, window.padded_dims)
        takes = window.inside(position, x.shape) & (compare("lt", where, 0) | ~keeps(best, value)[0])
        return [select(takes, value, best), select(takes, scalar(poly.linearize(position, x.shape), "i64"), where)]

    _, where = op.fold(shape, window.size, [scalar(0, x.dtype), scalar(-1, "i64")], step)
    base = op.map([poly.product(x.shape), 1], lambda _: op.read(start), start.dtype)
    updates = op.conform(source, shape).reshape([poly.product(shape), 1])
    return combine_at(op, [base], where, [updates], region=1)[0].reshape(x.shape)
