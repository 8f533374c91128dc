"""`torch.cond` and `while_loop`, and the numbers that are read from tensors in and around them."""

from typing import Any

from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder import control
from stepwell.to_linalg.builder.op import Array, Op, Scalar, scalar, with_item
from stepwell.to_linalg.ops.indexing import positions
from stepwell.to_linalg.ops.lowering import LOWERINGS, lowers
from stepwell.to_linalg.ops.reductions import around
from stepwell.to_linalg.ops.scatter import scatter

BIND_SIZE = "stepwell.bind_size"  # says that an integer that was read from a tensor is a given size
LOWERINGS[BIND_SIZE] = control.bind


@lowers("higher_order.cond")
def cond(op: Op, flag: Array, then: control.Body, otherwise: control.Body) -> tuple[Array, ...]:
    return tuple(control.branch(op, flag, then, otherwise, [shape for shape, _ in op.results]))


@lowers("higher_order.while_loop")
def while_loop(op: Op, *arguments: Any) -> tuple[Array, ...]:
    *start, test, step = arguments
    return tuple(control.loop(op, start, test, step))


@lowers("_local_scalar_dense")
def item(op: Op, x: Array) -> Expr:
    return x.reshape(()).at((), "f64" if is_float(x.dtype) else "i64")


# Inside a branch or a loop, such an integer is no symbol. These take one for a position, and gather or scatter.


def _run(op: Op, first: Expr, count: Size, step: Size) -> Array:
    return op.map([count], lambda index: first + scalar(index[0] * step, "i64"))


def _slice_start(start: Scalar | None, size: Size) -> Expr:
    first = scalar(start or 0, "i64")
    return apply("arith.maxsi", select(compare("lt", first, 0), first + scalar(size, "i64"), first), first.like(0))


def _read(op: Op, x: Array, dim: int, where: Array) -> Array:
    x = around(x, dim)
    row = positions(op, where, x.shape[1], "IndexError", wraps=True)
    shape = with_item(x.shape, 1, where.shape[0])
    return op.finish(op.map(shape, lambda index: x.at(with_item(index, 1, row(index[1:2]))), x.dtype))


def _write(op: Op, x: Array, source: Array, dim: int, where: Array) -> Array:
    x = around(x, dim)
    row = positions(op, where, x.shape[1], "IndexError", wraps=True)
    rows = op.map([1, *where.shape, 1], lambda index: apply("arith.index_cast", row(index[1:2]), type="i64"))
    source = source.reshape(with_item(x.shape, 1, where.shape[0]))
    updates = op.map(source.shape, lambda index: source.at(index, x.dtype), x.dtype)
    return op.finish(scatter(op, x, rows, updates, None))


@lowers("select.int.with_data")
def select_(op: Op, x: Array, dim: int, position: Expr) -> Array:
    return _read(op, x, dim, _run(op, position, 1, 1))


@lowers("select_scatter.with_data")
def select_scatter(op: Op, x: Array, source: Array, dim: int, position: Expr) -> Array:
    return _write(op, x, source, dim, _run(op, position, 1, 1))


@lowers("slice.Tensor.with_data")
def slice_(op: Op, x: Array, dim: int, start: Scalar | None, end: Scalar | None, step: Size) -> Array:
    return _read(op, x, dim, _run(op, _slice_start(start, x.shape[dim]), op.shape[dim], step))


@lowers("slice_scatter.with_data")
def slice_scatter(
    op: Op, x: Array, source: Array, dim: int, start: Scalar | None, end: Scalar | None, step: Size
) -> Array:
    return _write(op, x, source, dim, _run(op, _slice_start(start, x.shape[dim]), source.shape[dim], step))
