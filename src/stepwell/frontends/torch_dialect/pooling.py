"""Maximum and average pooling, in any number of dimensions."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.frontends.torch_dialect import dtypes
from stepwell.frontends.torch_dialect.contractions import per_dimension
from stepwell.frontends.torch_dialect.lowering import Array, Op, lowers, scalar
from stepwell.ir import expr, poly
from stepwell.ir.expr import Expr, Number, compare, select
from stepwell.ir.poly import Shape, Size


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

    def position(self, index: Shape, taps: Shape) -> list[Size]:
        parts = zip(index[-len(self.size) :], taps, self.stride, self.dilation, self.padding)
        return [i * stride + tap * dilation - padding for i, tap, stride, dilation, padding in parts]

    def read(self, index: Shape, taps: Shape, fill: Number, dtype: str) -> Expr:
        leading = self.x.rank - len(self.size)
        return self.x.padded([*index[:leading], *self.position(index, taps)], range(leading, self.x.rank), fill, dtype)


def _max_pool(rank: int) -> Callable[..., tuple[Array, Array]]:
    def lower(
        op: Op, x: Array, size: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil_mode: bool
    ) -> tuple[Array, Array]:
        window, dtype = _Window.of(x, rank, size, stride, padding, dilation), op.compute
        least = dtypes.limits(dtype)[0]

        def step(index: Shape, taps: Shape, best: Expr, where: Expr) -> list[Expr]:
            """The first of equal values wins, but the last NaN."""
            value, position = window.read(index, taps, least, dtype), window.position(index, taps)
            better = (
                compare("gt", value, best, dtypes.is_unsigned(dtype)) | dtypes.is_nan(value) | compare("lt", where, 0)
            )
            for at, limit in zip(position, window.space):
                better &= expr.in_bounds(at, limit)
            return [
                select(better, value, best),
                select(better, scalar(poly.linearize(position, window.space), "i64"), where),
            ]

        # Apart, so that the positions cost nothing where they are not used.
        values = op.reduce(
            "max", op.shape, window.size, dtype, lambda index, taps: window.read(index, taps, least, dtype)
        )
        _, positions = op.fold(op.shape, window.size, [scalar(least, dtype), expr.const(-1, "i64")], step)
        return op.finish(values), positions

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
        total = op.reduce(
            "sum", op.shape, window.size, op.compute, lambda index, taps: window.read(index, taps, 0, op.compute)
        )

        def covered(start: Size, length: Size, limit: Size, margin: Size) -> Size:
            if not ceil_mode and (count_padding or margin == 0):
                return length
            margin = margin if count_padding else 0
            return poly.minimum(start + length, limit + margin) - poly.maximum(start, -margin)

        def value(index: Shape) -> Expr:
            starts = window.position(index, (0,) * rank)
            count = scalar(
                divisor or poly.product(map(covered, starts, window.size, window.space, window.padding)), op.compute
            )
            return (
                total.at(index) / count
                if expr.is_float(op.dtype)
                else expr.apply("arith.divsi", total.at(index), count)
            )

        return op.result(value)

    return lower


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
    lowers(f"avg_pool{_rank}d")(_average_pool(_rank))


@lowers("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(op: Op, x: Array, space: Shape) -> Array:
    rank, dtype = len(space), op.compute
    old, new = x.shape[-rank:], op.shape[-rank:]
    even = [poly.exact_quotient(a, b) for a, b in zip(old, new)]

    def spans(index: Shape) -> list[tuple[Size, Size]]:
        return [
            (i * length, length) if length is not None else (i * a // b, poly.ceil_div((i + 1) * a, b) - i * a // b)
            for i, a, b, length in zip(index[-rank:], old, new, even)
        ]

    def term(index: Shape, taps: Shape) -> Expr:
        position, inside = list(index[:-rank]), expr.const(1, "i1")
        for (start, length), tap, limit, exact in zip(spans(index), taps, old, even):
            position.append(start + tap if exact is not None else poly.minimum(start + tap, limit - 1))
            inside &= expr.before(tap, length) if exact is None else inside
        return select(inside, x.at(position, dtype), 0)

    longest = [poly.ceil_div(a, b) + 1 if length is None else length for a, b, length in zip(old, new, even)]
    total = op.reduce("sum", op.shape, longest, dtype, term)
    return op.result(lambda index: total.at(index) / scalar(poly.product(length for _, length in spans(index)), dtype))
