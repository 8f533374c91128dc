"""Maximum and average pooling, in any number of dimensions."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Number, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops.convolution import per_dimension, require_a_window
from stepwell.to_linalg.ops.lowering import lowers

HUGE = 16  # taps along one side: a smaller window is better unrolled whole than cut to an open size


@dataclass(frozen=True)
class _Window:
    x: Array
    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @staticmethod
    def of(x: Array, rank: int, size: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)) -> "_Window":
        return _Window(x, *(per_dimension(values, rank) for values in (size, stride or size, padding, dilation)))

    @property
    def space(self) -> Shape:
        return self.x.shape[-len(self.size) :]

    def taps(self, ceil_mode: bool) -> Shape:
        """The taps that can reach the input. With `ceil_mode`, a huge window is a common way to pool a whole image."""
        parts = zip(self.size, self.space, self.padding)
        return tuple(
            poly.minimum(size, n + pad) if ceil_mode and poly.at_most(HUGE, size) else size for size, n, pad in parts
        )

    def position(self, index: Shape, taps: Shape) -> list[Size]:
        parts = zip(index[-len(self.size) :], taps, self.stride, self.dilation, self.padding)
        return [i * stride + tap * dilation - padding for i, tap, stride, dilation, padding in parts]

    def read(self, index: Shape, taps: Shape, fill: Number, dtype: str) -> Expr:
        leading = self.x.rank - len(self.size)
        return self.x.padded([*index[:leading], *self.position(index, taps)], range(leading, self.x.rank), fill, dtype)

    def count(self, index: Shape, ceil_mode: bool, count_padding: bool) -> Size:
        """How many elements an average is taken over."""

        def covered(start: Size, length: Size, limit: Size, margin: Size) -> Size:
            if not ceil_mode and (count_padding or margin == 0):
                return length
            margin = margin if count_padding else 0
            return poly.minimum(start + length, limit + margin) - poly.maximum(start, -margin)

        starts = self.position(index, (0,) * len(self.size))
        return poly.product(map(covered, starts, self.size, self.space, self.padding))


def largest(op: Op, window: Shape, candidate: Callable[[Shape, Shape], tuple[Expr, Size, Expr]]) -> list[Array]:
    """The largest candidate in each window, and its position. The first of equals wins, but the last NaN does."""

    def step(index: Shape, taps: Shape, best: Expr, where: Expr) -> list[Expr]:
        value, position, counts = candidate(index, taps)
        better = (
            compare("gt", value, best, dtypes.is_unsigned(op.dtype)) | dtypes.is_nan(value) | compare("lt", where, 0)
        )
        return [select(better & counts, value, best), select(better & counts, scalar(position, "i64"), where)]

    return op.fold(op.shape, window, [scalar(dtypes.limits(op.compute)[0], op.compute), expr.const(-1, "i64")], step)


def _max_pool(rank: int) -> Callable[..., tuple[Array, Array]]:
    def lower(
        op: Op, x: Array, size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
    ) -> tuple[Array, Array]:
        window, dtype = _Window.of(x, rank, size, stride, padding, dilation), op.compute
        least = dtypes.limits(dtype)[0]
        require_a_window(op, x, rank)

        def candidate(index: Shape, taps: Shape) -> tuple[Expr, Size, Expr]:
            position = window.position(index, taps)
            inside = functools.reduce(operator.and_, map(expr.in_bounds, position, window.space))
            return window.read(index, taps, least, dtype), poly.linearize(position, window.space), inside

        # The values have a reduction of their own, so that the positions cost nothing where they are not used.
        values = op.reduce(
            "max", op.shape, window.taps(ceil_mode), dtype, lambda index, taps: window.read(index, taps, least, dtype)
        )
        return op.finish(values), largest(op, window.taps(ceil_mode), candidate)[1]

    return lower


def _average_pool(rank: int) -> Callable[..., Array]:
    def lower(
        op: Op,
        x: Array,
        size: Shape,
        stride: Shape,
        padding: Shape,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Array:
        window = _Window.of(x, rank, size, stride, padding)
        require_a_window(op, x, rank)
        total = op.reduce(
            "sum",
            op.shape,
            window.taps(ceil_mode),
            op.compute,
            lambda index, taps: window.read(index, taps, 0, op.compute),
        )

        def value(index: Shape) -> Expr:
            count = scalar(divisor or window.count(index, ceil_mode, count_padding), op.compute)
            return (
                total.at(index) / count
                if expr.is_float(op.dtype)
                else expr.apply("arith.divsi", total.at(index), count)
            )

        return op.result(value)

    return lower


def _average_pool_backward(rank: int) -> Callable[..., Array]:
    def lower(
        op: Op,
        gradient: Array,
        x: Array,
        size: Shape,
        stride: Shape,
        padding: Shape,
        ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Array:
        """The input's gradient: each element sums its shares of the windows that hold it, from the last backward."""
        window, dtype = _Window.of(x, rank, size, stride, padding), op.compute
        shares = op.map(
            gradient.shape,
            lambda i: gradient.at(i, dtype) / scalar(divisor or window.count(i, ceil_mode, count_padding), dtype),
        )

        def term(index: Shape, taps: Shape) -> Expr:
            position, inside = list(index[:-rank]), expr.const(1, "i1")
            for dim in range(-rank, 0):
                last, offset = poly.divide(index[dim] + window.padding[dim], window.stride[dim])
                number, count = last - taps[dim], shares.shape[dim]
                position.append(poly.minimum(poly.maximum(number, 0), count - 1))
                inside &= expr.in_bounds(number, count)
                inside &= expr.before(offset + taps[dim] * window.stride[dim], window.size[dim])
            return select(inside, shares.at(position), 0)

        return op.finish(op.reduce("sum", x.shape, list(map(poly.ceil_div, window.size, window.stride)), dtype, term))

    return lower


for _rank in (2, 3):
    lowers(f"avg_pool{_rank}d_backward")(_average_pool_backward(_rank))
    lowers(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    lowers(f"avg_pool{_rank}d")(_average_pool(_rank))


@dataclass(frozen=True)
class _Adaptive:
    """Windows that cover the input's last dimensions as evenly as they can."""

    old: Shape
    new: Shape

    @staticmethod
    def of(op: Op, x: Array, rank: int) -> "_Adaptive":
        for size in x.shape[-rank:]:
            op.require(expr.before(0, size))
        return _Adaptive(x.shape[-rank:], op.shape[-rank:])

    @property
    def _even(self) -> list[Size | None]:
        return [poly.exact_quotient(a, b) for a, b in zip(self.old, self.new)]

    @property
    def longest(self) -> Shape:
        return tuple(
            poly.ceil_div(a, b) + 1 if length is None else length
            for a, b, length in zip(self.old, self.new, self._even)
        )

    def spans(self, index: Shape) -> list[tuple[Size, Size]]:
        """Where the window starts in each dimension, and its length."""
        return [
            (i * length, length) if length is not None else (i * a // b, poly.ceil_div((i + 1) * a, b) - i * a // b)
            for i, a, b, length in zip(index[-len(self.new) :], self.old, self.new, self._even)
        ]

    def tap(self, index: Shape, taps: Shape) -> tuple[list[Size], Expr]:
        """The input's index for one tap of a window, and whether the window is long enough to have that tap."""
        position, inside = list(index[: -len(self.new)]), expr.const(1, "i1")
        for (start, length), tap, limit, exact in zip(self.spans(index), taps, self.old, self._even):
            position.append(start + tap if exact is not None else poly.minimum(start + tap, limit - 1))
            inside &= expr.before(tap, length) if exact is None else inside
        return position, inside

    def count(self, index: Shape, dtype: str) -> Expr:
        return scalar(poly.product(length for _, length in self.spans(index)), dtype)

    def sums(self, op: Op, x: Array) -> Array:
        def term(index: Shape, taps: Shape) -> Expr:
            position, inside = self.tap(index, taps)
            return select(inside, x.at(position, op.compute), 0)

        return op.reduce("sum", op.shape, self.longest, op.compute, term)


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(op: Op, x: Array, space: Shape) -> Array:
    windows = _Adaptive.of(op, x, len(space))
    total = windows.sums(op, x)
    return op.result(lambda index: total.at(index) / windows.count(index, op.compute))


@lowers("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(op: Op, gradient: Array, x: Array) -> Array:
    """The gradient of an adaptive average pooling's input.

    The windows that hold an element are those that it would cover if the two sizes were swapped. A dimension that is
    not pooled has windows of one, so all but the first can be treated alike.
    """
    old, new = x.shape[1:], gradient.shape[1:]
    shares = op.map(gradient.shape, lambda i: gradient.at(i, op.compute) / _Adaptive(old, new).count(i, op.compute))
    return op.finish(_Adaptive(new, old).sums(op, shares))


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(op: Op, x: Array, space: Shape) -> tuple[Array, Array]:
    windows = _Adaptive.of(op, x, len(space))

    def candidate(index: Shape, taps: Shape) -> tuple[Expr, Size, Expr]:
        position, inside = windows.tap(index, taps)
        return x.at(position, op.compute), poly.linearize(position[-len(space) :], windows.old), inside

    values, positions = largest(op, windows.longest, candidate)
    return op.finish(values), positions
