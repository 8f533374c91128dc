"""Determinants, by Gaussian elimination with partial pivoting."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.onnx.arguments import as_index
from stepwell.to_linalg.onnx.lowering import Node, lowers, same_size
from stepwell.to_linalg.onnx.pointwise import floats_only
from stepwell.to_linalg.ops.reductions import best_with_position


def _eliminate(op: Op, done: Array, matrix: Array, product: Array) -> list[Array]:
    """Clear one more column, and multiply by its pivot."""
    batch, order, _ = matrix.shape
    step = done.at(())

    def at(index: Shape, row: Expr, column: Expr) -> Expr:
        return matrix.at((index[0], as_index(row), as_index(column)))

    def candidate(index: Shape, position: Shape) -> tuple[Expr, Size]:
        row = scalar(position[0], "i64")
        return select(compare("lt", row, step), -1, abs(at(index, row, step))), position[0]

    def cleared(index: Shape) -> Expr:
        best, row, column = pivots.at(index[:1]), scalar(index[1], "i64"), scalar(index[2], "i64")
        row, pivot = select(compare("eq", row, best), step, row), at(index, best, step)
        ratio = select(compare("eq", pivot, 0), 0, at(index, row, step) / pivot)
        return at(index, row, column) - ratio * at(index, best, column)

    def multiplied(index: Shape) -> Expr:
        pivot = at(index, pivots.at(index), step)
        return product.at(index) * select(compare("eq", pivots.at(index), step), pivot, -pivot)

    _, pivots = best_with_position(op, "max", (batch,), (order,), matrix.dtype, candidate)
    return [op.map((), lambda _: step + 1), op.map(matrix.shape, cleared), op.map(product.shape, multiplied)]


@lowers("Det")
def determinant(op: Node, x: Array) -> Array:
    floats_only(op, x)
    if x.rank < 2:
        raise op.invalid(f"has an input of rank {x.rank}, which is not a matrix")
    same_size(op, [x.shape[-2], x.shape[-1]], "numbers of rows and of columns")
    batch, order, dtype = poly.product(x.shape[:-2]), x.shape[-1], dtypes.widened(x.dtype)
    start = [
        op.map((), lambda _: expr.const(0, "i64")),
        op.giving(((batch, order, order), dtype)).finish(x),
        op.map([batch], lambda _: expr.const(1, dtype)),
    ]

    def is_unfinished(inner: Op, done: Array, *rest: Array) -> list[Array]:
        return [inner.map((), lambda _: compare("lt", done.at(()), scalar(order, "i64")))]

    return op.giving((x.shape[:-2], x.dtype)).finish(control.loop(op, start, is_unfinished, _eliminate)[2])
