"""Batch normalization."""

from stepwell.ir.loops.expr import Expr, apply
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder.op import Array, element
from stepwell.to_linalg.ops.reductions import Reduction
from stepwell.to_linalg.stablehlo.lowering import Node, lowers, others


@lowers("batch_norm_inference")
def inference(op: Node, x: Array, *parameters: Array, epsilon: float, feature_index: int) -> Array:
    scale, offset, mean, variance = parameters
    shape, dtype = op.common([x.shape[feature_index]], *(part.shape for part in parameters)), op.compute
    factor = op.map(shape, lambda c: scale.at(c, dtype) * apply("math.rsqrt", variance.at(c, dtype) + epsilon))

    def value(index: Shape) -> Expr:
        feature = [index[feature_index]]
        return (x.at(index, dtype) - mean.at(feature, dtype)) * factor.at(feature) + offset.at(feature, dtype)

    return op.giving((x.shape, op.dtype)).result(value)


@lowers("batch_norm_training")
def training(op: Node, x: Array, scale: Array, offset: Array, *, epsilon: float, feature_index: int) -> list[Array]:
    reduction = Reduction(op, x.shape, tuple(others(x.rank, [feature_index])))
    mean, squares = reduction.moments(x, op.compute)
    variance = reduction.then(squares, lambda total: total / reduction.count(op.compute))
    moments = [part.reshape([x.shape[feature_index]]) for part in (mean, variance)]
    result = inference(op, x, scale, offset, *moments, epsilon=epsilon, feature_index=feature_index)
    return [result, *(op.rounded(part, op.dtype) for part in moments)]


@lowers("batch_norm_grad")
def gradient(op: Node, x: Array, *operands: Array, epsilon: float, feature_index: int) -> list[Array]:
    (scale, mean, variance, y), dtype = operands, op.compute
    reduction = Reduction(op, op.common(x.shape, y.shape), tuple(others(x.rank, [feature_index])))
    factor = op.map(variance.shape, lambda c: apply("math.rsqrt", variance.at(c, dtype) + epsilon))

    def normalized(index: Shape) -> Expr:
        feature = [index[feature_index]]
        return (x.at(index, dtype) - mean.at(feature, dtype)) * factor.at(feature)

    of_scale = reduction.apply("sum", dtype, lambda index: y.at(index, dtype) * normalized(index))
    of_offset = reduction.apply("sum", dtype, lambda index: y.at(index, dtype))

    def value(index: Shape) -> Expr:
        feature = [index[feature_index]]
        shared = element(of_offset, index, dtype) + normalized(index) * element(of_scale, index, dtype)
        return (y.at(index, dtype) - shared / reduction.count(dtype)) * scale.at(feature, dtype) * factor.at(feature)

    totals = (op.rounded(total, op.dtype).reshape([x.shape[feature_index]]) for total in (of_scale, of_offset))
    return [op.giving((x.shape, op.dtype)).result(value), *totals]
