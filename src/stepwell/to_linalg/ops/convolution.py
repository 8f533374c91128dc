"""Convolutions in any number of dimensions, their transposes, and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array, Op
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.reductions import Reduction


def per_dimension(values: Sequence[Size], rank: int) -> Shape:
    """One value for each spatial dimension, from an argument that may be given once for them all."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def require_a_window(op: Op, x: Array, rank: int) -> None:
    """Fail a call whose image is empty or smaller than the window, as PyTorch does. Tracing checks only fixed sizes."""
    for size in (*x.shape[-rank:], *op.shape[-rank:]):
        if not isinstance(size, int):
            op.require(expr.before(0, size))


@dataclass(frozen=True)
class Convolution:
    """The three ways to contract an input, a weight `[out, in, *window]` and an output: each gives the third."""

    op: Op
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    trailing: Shape = ()  # the padding after the input, if that is not `padding` too

    @staticmethod
    def of(op: Op, x: Array, stride: Shape, padding: Shape, dilation: Shape, groups: int) -> "Convolution":
        stride, padding, dilation = (per_dimension(values, x.rank - 2) for values in (stride, padding, dilation))
        return Convolution(op, stride, padding, dilation, groups)

    def _grouped(self, x: Array, dim: int) -> Array:
        return x.reshape([*x.shape[:dim], self.groups, x.shape[dim] // self.groups, *x.shape[dim + 1 :]])

    def _pixel(self, x: Array, leading: Shape, at: Sequence[Size], taps: Sequence[Size]) -> Expr:
        moved = [i * s + tap * d - p for i, tap, s, d, p in zip(at, taps, self.stride, self.dilation, self.padding)]
        padded = [3 + dim for dim, p in enumerate(zip(self.padding, self.trailing or self.padding)) if p != (0, 0)]
        return x.padded([*leading, *moved], padded, dtype=self.op.compute)

    def output(self, x: Array, weight: Array, shape: Shape) -> Array:
        x, weight, dtype = self._grouped(x, 1), self._grouped(weight, 0), self.op.compute

        def term(index: Shape, window: Shape) -> Expr:
            n, group, out, *at = index
            return self._pixel(x, (n, group, window[0]), at, window[1:]) * weight.at([group, out, *window], dtype)

        return self.op.reduce("sum", [shape[0], *weight.shape[:2], *shape[2:]], weight.shape[2:], dtype, term).reshape(
            shape
        )

    def input(self, y: Array, weight: Array, shape: Shape) -> Array:
        """The transposed convolution, which gives an input from an output.

        It convolves the output, spread out by the stride and padded, with the weight turned around.
        """
        weight, window = self._grouped(weight, 0), weight.shape[2:]
        margins = [d * (k - 1) - p for d, k, p in zip(self.dilation, window, self.padding)]

        def turned(index: Shape) -> Expr:
            group, channel, out, *taps = index
            return weight.at([group, out, channel, *(k - 1 - tap for k, tap in zip(window, taps))])

        def spread(index: Shape) -> Expr:
            position, inside = [], expr.const(1, "i1")
            for i, margin, stride, size in zip(index[2:], margins, self.stride, y.shape[2:]):
                quotient, rest = poly.divide(poly.maximum(i - margin, 0), stride)
                position.append(poly.minimum(quotient, size - 1))
                inside &= expr.in_bounds(i - margin, size * stride) & compare("eq", Index(rest), 0)
            return select(inside, y.at([*index[:2], *position]), 0)

        def padded(index: Shape) -> Expr:
            return y.padded([*index[:2], *(i - margin for i, margin in zip(index[2:], margins))], range(2, y.rank))

        space = [size + d * (k - 1) for size, d, k in zip(shape[2:], self.dilation, window)]
        source = self.op.map([*y.shape[:2], *space], padded if set(self.stride) == {1} else spread, y.dtype)
        flipped = self.op.map([self.groups, weight.shape[2], weight.shape[1], *window], turned, weight.dtype)
        plain = replace(self, stride=(1,) * len(window), padding=(0,) * len(window), trailing=())
        return plain.output(source, flipped.reshape([shape[1], weight.shape[1], *window]), shape)

    def weight(self, x: Array, y: Array, shape: Shape) -> Array:
        x, y, dtype = self._grouped(x, 1), self._grouped(y, 1), self.op.compute

        def term(index: Shape, over: Shape) -> Expr:
            (group, out, channel, *taps), (n, *at) = index, over
            return self._pixel(x, (n, group, channel), at, taps) * y.at([n, group, out, *at], dtype)

        return self.op.reduce("sum", [*y.shape[1:3], *shape[1:]], [y.shape[0], *y.shape[3:]], dtype, term).reshape(
            shape
        )


@lowers("convolution")
def convolution(
    op: Op,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
) -> Array:
    ways = Convolution.of(op, x, stride, padding, dilation, groups)
    require_a_window(op, x, x.rank - 2)
    total = (ways.input if transposed else ways.output)(x, weight, op.shape)
    return op.result(lambda i: total.at(i) + bias.at(i[1:2], op.compute)) if bias else op.finish(total)


@lowers("convolution_backward")
def convolution_backward(
    op: Op,
    gradient: Array,
    x: Array,
    weight: Array,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    """The gradients of a convolution's input, weight and bias. Those that nothing uses are dropped as dead code."""
    op = replace(op, results=[(x.shape, x.dtype), *op.results[1:]])
    ways = Convolution.of(op, x, stride, padding, dilation, groups)
    results = (
        (ways.output if transposed else ways.input)(gradient, weight, x.shape),
        ways.weight(gradient, x, weight.shape) if transposed else ways.weight(x, gradient, weight.shape),
        Reduction.of(op, gradient, [0, *range(2, x.rank)]).apply(
            "sum", op.compute, lambda i: gradient.at(i, op.compute)
        ),
    )
    return tuple(op.finish(array, number) if op.results[number][1] else None for number, array in enumerate(results))
