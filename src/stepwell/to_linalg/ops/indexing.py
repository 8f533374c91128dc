"""Operators that read at positions given by data."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder.op import Array, Op, element, scalar, with_item
from stepwell.to_linalg.ops.lowering import lowers


def positions(op: Op, indices: Array, size: Size, error: str | None, wraps: bool = False) -> Callable[[Shape], Expr]:
    """Check indices into a dimension, and return how to read one. What is read is in range even if the check fails."""
    limit = scalar(size, "i64")

    def read(index: Shape) -> Expr:
        value = element(indices, index, "i64")
        return select(compare("lt", value, 0), value + limit, value) if wraps else value

    def valid(index: Shape) -> Expr:
        return compare("lt", read(index), limit, unsigned=True)

    # Tracing proved the others in range, but only for the sizes that it assumed.
    if error or op.function.symbols:
        op.check(
            indices.shape,
            valid,
            error or "InputError",
            f"an index is out of range{f' for size {size}' if isinstance(size, int) else ''}",
        )
    return lambda index: apply("arith.index_cast", select(valid(index), read(index), 0), type="index")


@lowers("embedding")
def embedding(op: Op, table: Array, indices: Array, *options: Any) -> Array:
    row = positions(op, indices, table.shape[0], "IndexError")
    return op.result(lambda index: table.at((row(index[:-1]), index[-1])))


@lowers("index_select")
def index_select(op: Op, x: Array, dim: int, indices: Array) -> Array:
    x, dim = x.reshape(x.shape or (1,)), x.axis(dim)
    indices = indices.reshape([poly.product(indices.shape)])
    position = positions(op, indices, x.shape[dim], "IndexError")
    shape = with_item(x.shape, dim, indices.shape[0])
    return op.finish(op.map(shape, lambda index: x.at(with_item(index, dim, position(index[dim : dim + 1]))), x.dtype))


@lowers("gather")
def gather(op: Op, x: Array, dim: int, indices: Array, sparse_grad: bool) -> Array:
    if indices.tensor.count == 0:
        return op.result(lambda _: scalar(0, op.dtype))
    x, indices, dim = x.reshape(x.shape or (1,)), indices.reshape(indices.shape or (1,)), x.axis(dim)
    position = positions(op, indices, x.shape[dim], "IndexError")
    return op.finish(op.map(indices.shape, lambda index: x.at(with_item(index, dim, position(index))), x.dtype))


def advanced_index(
    op: Op, x: Array, indices: Sequence[Array | None], error: str | None
) -> Callable[[Shape], list[Size | Expr]]:
    """Map an index of `x[indices]` to one of `x`."""
    chosen = {dim: array for dim, array in enumerate(indices) if array}
    readers = {dim: positions(op, array, x.shape[dim], error, wraps=True) for dim, array in chosen.items()}
    # The indices' common shape stands where they do if they are adjacent, and first otherwise.
    start = min(chosen) if max(chosen) - min(chosen) < len(chosen) else 0
    end = start + max(array.rank for array in chosen.values())

    def source(index: Shape) -> list[Size | Expr]:
        others = iter(index[:start] + index[end:])
        return [readers[dim](index[start:end]) if dim in chosen else next(others) for dim in range(x.rank)]

    return source


@lowers("_unsafe_index.Tensor")
def index(op: Op, x: Array, indices: Sequence[Array | None], error: str | None = None) -> Array:
    source = advanced_index(op, x, indices, error if 0 not in op.shape else None)
    return op.result(lambda index: x.at(source(index)))


def broadcast_shape(arrays: Iterable[Array]) -> Shape:
    columns = itertools.zip_longest(*(array.shape[::-1] for array in arrays), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]
