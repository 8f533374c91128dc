"""Determinants, from the LU factorization."""

from stepwell.ir.loops.expr import Expr, compare, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import floats_only
from stepwell.to_linalg.ops.factorizations import as_matrices, lu


@lowers("Det")
def determinant(op: Node, x: Array) -> Array:
    floats_only(op, x)
    if x.rank < 2:
        raise op.invalid(f"has an input of rank {x.rank}, which is not a matrix")
    op.same_size([x.shape[-2], x.shape[-1]], "numbers of rows and of columns")
    factors, pivots, _ = lu(op, as_matrices(op, x))

    def signed(index: Shape, step: Shape) -> Expr:
        pivot = factors.at((*index, *step, *step))
        return select(compare("eq", pivots.at((*index, *step)), scalar(step[0] + 1, "i32")), pivot, -pivot)

    product = op.reduce("prod", pivots.shape[:1], pivots.shape[1:], factors.dtype, signed)
    return op.giving((x.shape[:-2], x.dtype)).finish(product)
