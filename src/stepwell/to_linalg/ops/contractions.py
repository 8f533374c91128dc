"""Matrix products."""

from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder.op import Array, Op, Scalar, element, scalar
from stepwell.to_linalg.ops.lowering import lowers


def _product(op: Op, a: Array, b: Array) -> Array:
    def term(index: Shape, k: Shape) -> Expr:
        *batch, row, column = index
        return a.at((*batch, row, *k), op.compute) * b.at((*batch, *k, column), op.compute)

    return op.reduce("sum", op.shape, a.shape[-1:], op.compute, term)


@lowers("mm", "bmm", "_int_mm")
def matmul(op: Op, a: Array, b: Array) -> Array:
    return op.finish(_product(op, a, b))


@lowers("addmm", "baddbmm")
def addmm(op: Op, bias: Array, a: Array, b: Array, beta: Scalar, alpha: Scalar) -> Array:
    product = _product(op, a, b)

    def value(index: Shape) -> Expr:
        scaled = product.at(index) * scalar(alpha, op.compute)
        return scaled if beta == 0 else scaled + element(bias, index, op.compute) * scalar(beta, op.compute)

    return op.result(value)
