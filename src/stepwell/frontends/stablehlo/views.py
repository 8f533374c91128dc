"""Operations that move elements by position, and those that make an array of positions or sizes."""

from collections.abc import Sequence
from typing import TypeAlias

from stepwell.frontends.builder.constants import vector
from stepwell.frontends.builder.op import Array, scalar, with_item
from stepwell.frontends.stablehlo.lowering import Node, lowers, placed
from stepwell.frontends.torch_dialect import views
from stepwell.ir import expr, poly
from stepwell.ir.expr import Const, Expr, Index, compare, select
from stepwell.ir.poly import Shape, Size

Sizes: TypeAlias = Array | Sequence[Size]  # an attribute, or an operand in the dynamic form of an operation


def _result_shape(op: Node, given: Sizes | None) -> Shape:
    return op.fixed if given is None else op.sizes(given)


@lowers("reshape", "dynamic_reshape")
def reshape(op: Node, x: Array, shape: Array | None = None) -> Array:
    wanted = _result_shape(op, shape)
    op.common([poly.product(x.shape)], [poly.product(wanted)])
    for size in wanted:
        op.require(expr.before(-1, size))
    return x.reshape(wanted)


@lowers("transpose")
def transpose(op: Node, x: Array, *, permutation: Sequence[int]) -> Array:
    return op.map([x.shape[dim] for dim in permutation], lambda index: op.read(x, placed(permutation, index)), x.dtype)


@lowers("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(op: Node, x: Array, shape: Sizes | None = None, *, broadcast_dimensions: Sequence[int]) -> Array:
    wanted = _result_shape(op, shape)

    def step(size: Size, full: Size) -> Size:
        """An open size may turn out to be 1."""
        op.require(expr.equal(size, full) | expr.equal(size, 1))
        return 1 if size == full else poly.minimum(poly.maximum(size - 1, 0), 1)

    steps = [(dim, step(size, wanted[dim])) for size, dim in zip(x.shape, broadcast_dimensions)]
    if poly.product(wanted) == poly.product(x.shape) and list(broadcast_dimensions) == sorted(broadcast_dimensions):
        return x.reshape(wanted)
    return op.map(wanted, lambda index: op.read(x, [index[dim] * by for dim, by in steps]), x.dtype)


@lowers("broadcast")
def broadcast(op: Node, x: Array, *, broadcast_sizes: Sequence[int]) -> Array:
    return op.map([*broadcast_sizes, *x.shape], lambda index: op.read(x, index[len(broadcast_sizes) :]), x.dtype)


@lowers("reverse")
def reverse(op: Node, x: Array, *, dimensions: Sequence[int]) -> Array:
    return views.flip(op.giving((x.shape, x.dtype)), x, dimensions)


@lowers("slice", "real_dynamic_slice")
def slice_(op: Node, x: Array, start_indices: Sizes, limit_indices: Sizes, strides: Sizes) -> Array:
    starts, limits, steps = op.sizes(start_indices), op.sizes(limit_indices), op.sizes(strides, 1)
    shape = [poly.ceil_div(limit - start, step) for start, limit, step in zip(starts, limits, steps)]
    return op.map(shape, lambda index: op.read(x, [a + i * b for a, i, b in zip(starts, index, steps)]), x.dtype)


@lowers("concatenate")
def concatenate(op: Node, *pieces: Array, dimension: int) -> Array:
    shape = op.common(*(with_item(piece.shape, dimension, 0) for piece in pieces))
    shape = with_item(shape, dimension, sum(piece.shape[dimension] for piece in pieces))
    return views.concatenate(op.giving((shape, op.dtype)), pieces, dimension)


def dilated(size: Size, dilation: Size) -> Size:
    return size if dilation == 1 else poly.maximum((size - 1) * dilation + 1, 0)


def padded(op: Node, x: Array, fill: Expr, low: Shape, high: Shape, dilations: Shape) -> Array:
    """Spread the elements `dilations` apart, and then add to the edges, or take from them."""
    shape = [a + dilated(size, by) + b for a, size, by, b in zip(low, x.shape, dilations, high)]

    def value(index: Shape) -> Expr:
        moved = [i - amount for i, amount in zip(index, low)]
        if set(dilations) <= {1} and isinstance(fill, Const):
            return x.padded(moved, [dim for dim in range(x.rank) if low[dim] != 0 or high[dim] != 0], fill.value)
        position, inside = [], expr.const(1, "i1")
        for i, by, size, before, after in zip(moved, dilations, x.shape, low, high):
            if (by, before, after) != (1, 0, 0):
                inside &= expr.in_bounds(i, dilated(size, by))
                i, rest = poly.divide(poly.maximum(i, 0), by)
                if rest != 0:
                    inside &= compare("eq", Index(rest), 0)
                i = poly.minimum(i, size - 1)
                op.require(expr.before(0, size))
            position.append(i)
        return select(inside, x.at(position), fill)

    return op.map(shape, (lambda _: fill) if 0 in x.shape else value, x.dtype)


@lowers("pad", "dynamic_pad")
def pad(
    op: Node, x: Array, fill: Array, edge_padding_low: Sizes, edge_padding_high: Sizes, interior_padding: Sizes
) -> Array:
    low, high = (op.sizes(amounts, -(2**62)) for amounts in (edge_padding_low, edge_padding_high))
    return padded(op, x, op.read(fill), low, high, tuple(gap + 1 for gap in op.sizes(interior_padding)))


@lowers("iota", "dynamic_iota")
def iota(op: Node, shape: Array | None = None, *, iota_dimension: int) -> Array:
    return op.map(_result_shape(op, shape), lambda index: scalar(index[iota_dimension], op.dtype), op.dtype)


@lowers("get_dimension_size")
def get_dimension_size(op: Node, x: Array, *, dimension: int) -> Array:
    if poly.interval(x.shape[dimension])[1] >= 2**31:
        op.require(expr.before(x.shape[dimension], 2**31))
    return op.map((), lambda _: scalar(x.shape[dimension], op.dtype))


@lowers("shape.shape_of")
def shape_of(op: Node, x: Array) -> Array:
    """Upstream's expansions of CHLO make their constants with it."""
    return vector(op, x.shape)
