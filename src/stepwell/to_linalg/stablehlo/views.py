"""Operations that move elements by position."""

from collections.abc import Sequence
from typing import TypeAlias

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, Index, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import folded, items
from stepwell.to_linalg.builder.op import Array, as_index, scalar, with_item
from stepwell.to_linalg.ops import views
from stepwell.to_linalg.stablehlo.lowering import Node, lowers, placed

Sizes: TypeAlias = Array | Sequence[Size]  # an attribute, or an operand in the dynamic form of an operation


@lowers("reshape", "dynamic_reshape")
def reshape(op: Node, x: Array, shape: Array | None = None) -> Array:
    wanted = op.result_shape(shape)
    op.common([poly.product(x.shape)], [poly.product(wanted)])
    for size in wanted:
        op.require(expr.before(-1, size))
    return x.reshape(wanted)


@lowers("transpose")
def transpose(op: Node, x: Array, *, permutation: Sequence[int]) -> Array:
    return op.map([x.shape[dim] for dim in permutation], lambda index: op.read(x, placed(permutation, index)), x.dtype)


@lowers("broadcast_in_dim", "dynamic_broadcast_in_dim")
def broadcast_in_dim(op: Node, x: Array, shape: Sizes | None = None, *, broadcast_dimensions: Sequence[int]) -> Array:
    wanted = op.result_shape(shape)

    def step(size: Size, full: Size) -> Size:
        """How far the operand's index moves with the result's: 0 where its size, which may be open, is 1."""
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


@lowers("slice")
def slice_(op: Node, x: Array, *, start_indices: Shape, limit_indices: Shape, strides: Shape) -> Array:
    shape = [poly.ceil_div(limit - start, step) for start, limit, step in zip(start_indices, limit_indices, strides)]
    return op.map(shape, lambda i: op.read(x, [a + n * b for a, n, b in zip(start_indices, i, strides)]), x.dtype)


def clamped(x: Array, index: Sequence[Size], highest: Size) -> Expr:
    """An element as an i64 from 0 to `highest`."""
    value, limit = x.at(index, "i64"), scalar(highest, "i64")
    if dtypes.is_unsigned(x.dtype):
        return apply("arith.minui", value, limit)
    return apply("arith.minsi", apply("arith.maxsi", value, value.like(0)), limit)


def moved(start: Size | Expr, offset: Size) -> Size | Expr:
    """A position past a start, which is an i64 if it depends on data."""
    if not isinstance(start, Expr):
        return start + offset
    return as_index(start) if offset == 0 else as_index(start) + Index(offset)


@lowers("real_dynamic_slice")
def real_dynamic_slice(op: Node, x: Array, starts: Array, limits: Array, strides: Array) -> Array:
    """A slice whose bounds are operands. Its lengths are often known even where its starts are not."""
    spans = op.sizes(op.map([x.rank], lambda index: limits.at(index) - starts.at(index), starts.dtype))
    steps, firsts = op.sizes(strides, 1), folded(op, items(op, starts))
    for dim, (size, span, step) in enumerate(zip(x.shape, spans, steps)):
        op.require(expr.before(0, step))
        if isinstance(firsts[dim], Expr):
            op.require(expr.before(span, size + 1))
            firsts[dim] = clamped(starts, [dim], size - span)
    shape = list(map(poly.ceil_div, spans, steps))
    return op.map(shape, lambda index: x.at([moved(a, i * b) for a, i, b in zip(firsts, index, steps)]), x.dtype)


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
        source = [i - amount for i, amount in zip(index, low)]
        if set(dilations) <= {1} and isinstance(fill, Const):
            return x.padded(source, [dim for dim in range(x.rank) if low[dim] != 0 or high[dim] != 0], fill.value)
        position, inside = [], expr.const(1, "i1")
        for i, by, size, before, after in zip(source, dilations, x.shape, low, high):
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
