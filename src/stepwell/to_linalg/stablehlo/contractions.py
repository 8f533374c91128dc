"""Products and convolutions."""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.stablehlo.lowering import Node, lowers, others, placed
from stepwell.to_linalg.stablehlo.views import Sizes
from stepwell.to_linalg.stablehlo.windows import Window


def _product(op: Node, a: Array, b: Array, batch: Sequence[Sequence[int]], summed: Sequence[Sequence[int]]) -> Array:
    """The general product of two arrays. `batch` and `summed` each list dimensions of `a`, and then those of `b`."""
    free = [others(x.rank, batch[side], summed[side]) for side, x in enumerate((a, b))]

    def sizes(dims: Sequence[Sequence[int]]) -> list[list[Any]]:
        return [[x.shape[dim] for dim in own_dims] for x, own_dims in zip((a, b), dims)]

    def term(index: Shape, position: Shape) -> Expr:
        start, middle = len(batch[0]), len(batch[0]) + len(free[0])
        left, right = (
            x.at(placed([*batch[side], *free[side], *summed[side]], [*index[:start], *own, *position]), op.compute)
            for side, (x, own) in enumerate(((a, index[start:middle]), (b, index[middle:])))
        )
        return left * right

    rows, columns = sizes(free)
    shape = [*op.common(*sizes(batch)), *rows, *columns]
    return op.rounded(op.reduce("sum", shape, op.common(*sizes(summed)), op.compute, term), op.dtype)


@lowers("dot_general")
def dot_general(op: Node, a: Array, b: Array, *, dot_dimension_numbers: Any) -> Array:
    dims = dot_dimension_numbers
    batch = (dims.lhs_batching_dimensions, dims.rhs_batching_dimensions)
    return _product(op, a, b, batch, (dims.lhs_contracting_dimensions, dims.rhs_contracting_dimensions))


@lowers("dot")
def dot(op: Node, a: Array, b: Array) -> Array:
    return _product(op, a, b, ((), ()), ([a.rank - 1], [0]))


def _grouped(op: Node, x: Array, dim: int, groups: int) -> Array:
    op.require_equal("elements left over from its groups", x.shape[dim] % groups, 0)
    return x.reshape([*x.shape[:dim], groups, x.shape[dim] // groups, *x.shape[dim + 1 :]])


@lowers("convolution", "dynamic_conv")
def convolution(
    op: Node,
    x: Array,
    kernel: Array,
    padding: Sizes = (),
    *,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    window_strides: Sequence[int] = (),
    lhs_dilation: Sequence[int] = (),
    rhs_dilation: Sequence[int] = (),
    window_reversal: Sequence[bool] = (),
) -> Array:
    """Lower a convolution in any layout.

    A group is a dimension of its own: before the kernel's outputs, and before the input's features or batch.
    """
    dims, groups = dimension_numbers, feature_group_count * batch_group_count
    taps = [kernel.shape[dim] for dim in dims.kernel_spatial_dimensions]
    window = Window.of(op, dims.input_spatial_dimensions, taps, window_strides, lhs_dilation, rhs_dilation, padding)
    split = dims.input_batch_dimension if batch_group_count > 1 else dims.input_feature_dimension
    space, source = window.counts(x), window.spread(op, x, scalar(0, x.dtype))
    source, weights = (
        _grouped(op, source, split, groups),
        _grouped(op, kernel, dims.kernel_output_feature_dimension, groups),
    )
    batch = x.shape[dims.input_batch_dimension] // batch_group_count
    channels = op.common(
        [x.shape[dims.input_feature_dimension] // feature_group_count],
        [kernel.shape[dims.kernel_input_feature_dimension]],
    )
    features = kernel.shape[dims.kernel_output_feature_dimension]

    def layout(order: Sequence[int], items: Sequence[Any], group: Any, before: int) -> list[Any]:
        ordered = placed(order, items)
        return [*ordered[:before], group, *ordered[before:]]

    def term(index: Shape, position: Shape) -> Expr:
        rest = list(index)
        group, (*at, channel) = rest.pop(dims.output_feature_dimension), position
        n, feature, *pixel = (rest[dim] for dim in outputs)
        turned = [size - 1 - i if back else i for i, size, back in zip(at, taps, window_reversal or [False] * len(at))]
        read = layout(inputs, [n, channel, *window.position(pixel, at)], group, split)
        edges = [dim + (dim > split) for dim in window.padded_dims]
        weight = layout(filters, [channel, feature, *turned], group, dims.kernel_output_feature_dimension)
        return source.padded(read, edges, dtype=op.compute) * weights.at(weight, op.compute)

    inputs = [dims.input_batch_dimension, dims.input_feature_dimension, *dims.input_spatial_dimensions]
    filters = [
        dims.kernel_input_feature_dimension,
        dims.kernel_output_feature_dimension,
        *dims.kernel_spatial_dimensions,
    ]
    outputs = [dims.output_batch_dimension, dims.output_feature_dimension, *dims.output_spatial_dimensions]
    shape = layout(outputs, [batch, features // groups, *space], groups, dims.output_feature_dimension)
    total = op.reduce("sum", shape, [*taps, *channels], op.compute, term)
    return op.rounded(total, op.dtype).reshape(placed(outputs, [batch, features, *space]))
