"""Operators that read at positions given by data."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, compare, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder.constants import expect, folded
from stepwell.to_linalg.builder.op import Array, as_index, with_item, word
from stepwell.to_linalg.onnx.arguments import every, single, wrapped
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.reshaping import counts
from stepwell.to_linalg.onnx.slicing import part
from stepwell.to_linalg.ops.indexing import positions


def axis_of(op: Node, x: Array, axis: int) -> int:
    if not x.rank:
        raise op.invalid("cannot take a scalar")
    return op.axis(axis, x.rank)


@lowers("Gather")
def gather(op: Node, x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_of(op, x, axis)
    size, end = x.shape[axis], axis + indices.rank
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if poly.product(indices.shape) == 1:
        (known,) = folded(op, [wrapped(single(op, indices, "indices", "i64"), size)])
        if not isinstance(known, Expr) and (inside := expr.in_bounds(known, size)) is not expr.const(0, "i1"):
            op.require(inside)
            return part(op, x, axis, known, 1).reshape(shape)
    row = positions(op, indices, size, "IndexError", wraps=True)
    return op.map(shape, lambda index: x.at((*index[:axis], row(index[axis:end]), *index[end:])), x.dtype)


def check_elements(op: Node, x: Array, indices: Array, axis: int) -> None:
    """Check the indices of an operator that has one for each element, such as `GatherElements`."""
    if indices.rank != x.rank:
        raise op.invalid(f"has indices of rank {indices.rank} for data of rank {x.rank}")
    fits = every(expr.before(indices.shape[dim], x.shape[dim] + 1) for dim in range(x.rank) if dim != axis)
    expect(op, fits, "has more indices than data along another dimension than its axis")


@lowers("GatherElements")
def gather_elements(op: Node, x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = axis_of(op, x, axis)
    check_elements(op, x, indices, axis)
    position = positions(op, indices, x.shape[axis], "IndexError", wraps=True)
    return op.map(indices.shape, lambda index: x.at(with_item(index, axis, position(index))), x.dtype)


def row_numbers(op: Node, indices: Array, shape: Shape) -> Array:
    """Check tuples of indices into the first dimensions of a shape, and give each one's row-major number."""
    depth = indices.shape[-1] if indices.rank else -1
    if not isinstance(depth, int):
        raise op.unsupported("has tuples of indices whose length is open")
    if not 0 <= depth <= len(shape):
        raise op.invalid(f"has indices of shape {list(indices.shape)} for {len(shape)} dimensions")
    columns = (part(op, indices, indices.rank - 1, dim, 1).reshape(indices.shape[:-1]) for dim in range(depth))
    readers = [positions(op, column, size, "IndexError", wraps=True) for column, size in zip(columns, shape)]

    def number(index: Shape) -> Expr:
        total = word(0)
        for read, size in zip(readers, shape):
            total = total * word(size) + expr.apply("arith.index_cast", read(index), type="i64")
        return total

    return op.map(indices.shape[:-1], number)


@lowers("GatherND")
def gather_nd(op: Node, x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise op.invalid(f"has {batch_dims} batch dimensions, with data of rank {x.rank} and indices of {indices.rank}")
    batch = tuple(op.same_size(pair) for pair in zip(x.shape[:batch_dims], indices.shape))
    rows = row_numbers(op, indices, x.shape[batch_dims:])
    end = batch_dims + poly.estimate(indices.shape[-1])
    table = x.reshape([*x.shape[:batch_dims], poly.product(x.shape[batch_dims:end]), *x.shape[end:]])
    return op.map(
        (*batch, *rows.shape[batch_dims:], *x.shape[end:]),
        lambda i: table.at((*i[:batch_dims], as_index(rows.at(i[: rows.rank])), *i[rows.rank :])),
        x.dtype,
    )


@lowers("OneHot")
def one_hot(op: Node, indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    axis = op.axis(axis, indices.rank + 1)
    (size,) = counts(op, [single(op, depth, "depth", "i64")], "depth")
    expect(op, expr.equal(poly.product(values.shape), 2), "takes two values")
    off, on = (values.reshape([2]).at([number]) for number in range(2))

    def value(index: Shape) -> Expr:
        hot = indices.at(index[:axis] + index[axis + 1 :], "i64")
        return select(compare("eq", wrapped(hot, size) if op.opset >= 11 else hot, word(index[axis])), on, off)

    return op.map((*indices.shape[:axis], size, *indices.shape[axis:]), value, values.dtype)


@lowers("ReverseSequence")
def reverse_sequence(op: Node, x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    if x.rank < 2 or lengths.rank != 1 or {batch_axis, time_axis} != {0, 1}:
        raise op.invalid("needs a batch axis and a time axis among its first two, and a list of lengths")
    op.same_size([x.shape[batch_axis], lengths.shape[0]])
    limit = word(x.shape[time_axis])
    op.check(
        lengths.shape,
        lambda index: compare("le", lengths.at(index, "i64"), limit, unsigned=True),
        "InputError",
        "a sequence's length is out of range",
    )

    def value(index: Shape) -> Expr:
        time, length = word(index[time_axis]), lengths.at([index[batch_axis]], "i64")
        source = select(compare("lt", time, length) & compare("le", length, limit), length - 1 - time, time)
        return x.at(with_item(index, time_axis, as_index(source)))

    return op.map(x.shape, value, x.dtype)
