"""Matrix products and convolutions."""

from collections.abc import Sequence

from stepwell.frontends.torch_dialect.lowering import Array, Op, Scalar, element, lowers, scalar
from stepwell.ir.expr import Expr
from stepwell.ir.poly import Shape, Size


def _product(op: Op, a: Array, b: Array) -> Array:
    def term(index: Shape, k: Shape) -> Expr:
        *batch, row, column = index
        return a.at((*batch, row, *k), op.compute) * b.at((*batch, *k, column), op.compute)

    return op.reduce("sum", op.shape, a.shape[-1:], op.compute, term)


@lowers("mm", "bmm")
def matmul(op: Op, a: Array, b: Array) -> Array:
    return op.finish(_product(op, a, b))


@lowers("addmm", "baddbmm")
def addmm(op: Op, bias: Array, a: Array, b: Array, beta: Scalar, alpha: Scalar) -> Array:
    product = _product(op, a, b)

    def value(index: Shape) -> Expr:
        scaled = product.at(index) * scalar(alpha, op.compute)
        return scaled if beta == 0 else scaled + element(bias, index, op.compute) * scalar(beta, op.compute)

    return op.result(value)


def per_dimension(values: Sequence[Size], rank: int) -> Shape:
    """An argument that may be given once for all spatial dimensions."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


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
    rank = x.rank - 2
    stride, padding, dilation = (per_dimension(values, rank) for values in (stride, padding, dilation))
    batch, channels, *space = op.shape
    x = x.reshape([batch, groups, weight.shape[1], *x.shape[2:]])
    weight = weight.reshape([groups, channels // groups, *weight.shape[1:]])

    def term(index: Shape, window: Shape) -> Expr:
        (n, group, out, *at), (channel, *taps) = index, window
        moved = [i * s + tap * d - p for i, tap, s, d, p in zip(at, taps, stride, dilation, padding)]
        pixel = x.padded(
            [n, group, channel, *moved], [3 + dim for dim in range(rank) if padding[dim] != 0], dtype=op.compute
        )
        return pixel * weight.at([group, out, *window], op.compute)

    total = op.reduce("sum", [batch, *weight.shape[:2], *space], weight.shape[2:], op.compute, term).reshape(op.shape)
    return op.result(lambda i: total.at(i) + bias.at(i[1:2], op.compute)) if bias else op.finish(total)
