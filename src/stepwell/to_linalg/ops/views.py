"""Operators that move elements by position: reshapes, transposes, slices, padding and concatenation."""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, Index, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array, Op, Scalar, element, scalar, with_item
from stepwell.to_linalg.ops.lowering import lowers
from stepwell.to_linalg.ops.scatter import scatter_slice


@lowers("view", "_unsafe_view", "unsqueeze", "alias", "detach", "clone", "lift_fresh_copy")
def reshape(op: Op, x: Array, *options: Any) -> Array:
    return x.reshape(op.shape)


@lowers("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(op: Op, x: Array, dims: int | Sequence[int] | None = None) -> Array:
    """Drop dimensions of one element. Tracing kept each open one, so a call in which that is 1 fails."""
    for dim in range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims:
        if x.rank and not isinstance(size := x.shape[dim], int):
            op.require(expr.before(1, size) | expr.before(size, 1))
    return x.reshape(op.shape)


@lowers("permute")
def permute(op: Op, x: Array, dims: Sequence[int]) -> Array:
    order = [x.axis(dim) for dim in dims]
    return op.result(lambda index: x.at([index[order.index(dim)] for dim in range(x.rank)]))


@lowers("t", "transpose.int")
def transpose(op: Op, x: Array, a: int = 0, b: int = -1) -> Array:
    swap = {x.axis(a): x.axis(b), x.axis(b): x.axis(a)}
    return permute(op, x, [swap.get(dim, dim) for dim in range(x.rank)])


@lowers("expand")
def expand(op: Op, x: Array, *options: Any) -> Array:
    return op.result(lambda index: element(x, index, x.dtype))


@lowers("repeat")
def repeat(op: Op, x: Array, repeats: Sequence[Size]) -> Array:
    x = x.reshape((1,) * (len(repeats) - x.rank) + x.shape)
    interleaved = [size for pair in zip(repeats, x.shape) for size in pair]
    return op.map(interleaved, lambda index: x.at(index[1::2]), x.dtype).reshape(op.shape)


@lowers("flip")
def flip(op: Op, x: Array, dims: Sequence[int]) -> Array:
    flipped = {x.axis(dim) for dim in dims}
    return op.result(lambda index: x.at([x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(index)]))


def _wrapped(position: Size, size: Size) -> Size:
    """A position counted from the start, given one that counts from the end if it is negative."""
    return position + size * poly.minimum(poly.maximum(-position, 0), 1)


def slice_start(start: Size | None, size: Size) -> Size:
    return poly.maximum(_wrapped(start or 0, size), 0)


def slice_(op: Op, x: Array, dim: int, start: Size | None, step: Size) -> Array:
    dim = x.axis(dim)
    first = slice_start(start, x.shape[dim])
    return op.result(lambda index: x.at(with_item(index, dim, first + step * index[dim])))


@lowers("select.int")
def select_(op: Op, x: Array, dim: int, position: Size) -> Array:
    dim = x.axis(dim)
    return op.result(lambda index: x.at((*index[:dim], _wrapped(position, x.shape[dim]), *index[dim:])))


@lowers("diagonal")
def diagonal(op: Op, x: Array, offset: int, first: int, second: int) -> Array:
    def value(index: Shape) -> Expr:
        others = iter(index)
        starts = {x.axis(first): max(-offset, 0), x.axis(second): max(offset, 0)}
        return x.at([index[-1] + starts[dim] if dim in starts else next(others) for dim in range(x.rank)])

    return op.result(value)


@lowers("unfold")
def unfold(op: Op, x: Array, dim: int, size: int, step: int) -> Array:
    dim = x.axis(dim)
    return op.result(lambda i: x.at(with_item(i[:-1], dim, i[dim] * step + i[-1]) if x.rank else ()))


@lowers("as_strided")
def as_strided(op: Op, x: Array, shape: Shape, strides: Shape, offset: Size | None) -> Array:
    """Read an array by strides, which count in its row-major order. The importer makes that its storage's order."""
    flat = x.reshape([x.tensor.count])
    return op.result(lambda index: flat.at([sum((i * stride for i, stride in zip(index, strides)), offset or 0)]))


@lowers("constant_pad_nd")
def constant_pad(op: Op, x: Array, amounts: Sequence[Size], fill: Scalar) -> Array:
    low = {x.rank - 1 - number: amount for number, amount in enumerate(amounts[::2])}
    filler = scalar(fill, x.dtype)

    def value(index: Shape) -> Expr:
        moved = [i - low.get(dim, 0) for dim, i in enumerate(index)]
        if isinstance(filler, Const):
            return x.padded(moved, list(low), filler.value)
        inside = expr.const(1, "i1")
        for dim in low:
            inside &= expr.in_bounds(moved[dim], x.shape[dim])
        return select(inside, x.padded(moved, list(low)), filler)

    return op.result(value)


# More pieces than this are joined in stages, which bounds the size of one kernel.
MOST_PIECES = 8


@lowers("cat")
def concatenate(op: Op, pieces: Sequence[Array], dim: int) -> Array:
    dim %= len(op.shape)

    def join(parts: Sequence[Array]) -> Array:
        if len(parts) > MOST_PIECES:
            parts = [join(parts[start : start + MOST_PIECES]) for start in range(0, len(parts), MOST_PIECES)]
            return join(parts)
        index = poly.counters(len(op.shape))
        total = end = sum(part.shape[dim] for part in parts)
        value = None
        for part in reversed(parts):
            piece = part.padded(with_item(index, dim, index[dim] - (end - part.shape[dim])), [dim], dtype=op.dtype)
            value = piece if value is None else select(expr.before(index[dim], end), piece, value)
            end -= part.shape[dim]
        return op.map(with_item(op.shape, dim, total), lambda _: value or scalar(0, op.dtype), op.dtype)

    return join([piece for piece in pieces if piece.tensor.count != 0]).reshape(op.shape)


def never_empty(op: Op, x: Array, dim: int, fill: Expr | int = 0) -> Array:
    """An array with one element along `dim` if it had none, so that a position which is clamped to it can be read."""
    size = x.shape[dim]
    if poly.interval(size)[0] > 0:
        return x
    shape = with_item(x.shape, dim, poly.maximum(size, 1))
    return op.map(shape, lambda index: select(expr.before(0, size), x.padded(index, [dim]), fill), x.dtype)


@lowers("slice_scatter")
def slice_scatter(op: Op, x: Array, source: Array, dim: int, start: Size | None, end: Size | None, step: Size) -> Array:
    dim = x.axis(dim)
    first, count = slice_start(start, x.shape[dim]), source.shape[dim]
    if count == x.shape[dim] and first == 0:
        return op.finish(source)
    if count != 0 and x.tensor.count != 0 and op.function.could_overwrite(x.tensor):
        return scatter_slice(op, x, source, dim, first, step)

    def value(index: Shape) -> Expr:
        moved = index[dim] - first
        if step == 1:
            piece = source.padded(with_item(index, dim, moved), [dim], dtype=x.dtype)
            return select(expr.in_bounds(moved, count), piece, x.at(index))
        position, off_step = poly.divide(poly.maximum(moved, 0), step)
        pieces = never_empty(op, source, dim)
        piece = pieces.at(with_item(index, dim, poly.minimum(position, pieces.shape[dim] - 1)), x.dtype)
        return select(expr.in_bounds(moved, count * step) & compare("eq", Index(off_step), 0), piece, x.at(index))

    return x if count == 0 else op.result(value)


@lowers("select_scatter")
def select_scatter(op: Op, x: Array, source: Array, dim: int, position: Size) -> Array:
    return slice_scatter(op, x, source.reshape(with_item(x.shape, x.axis(dim), 1)), dim, position, None, 1)
