"""Convolutions in any number of dimensions, and their transposes."""

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.window import Ints, Window, per_axis
from stepwell.to_linalg.ops.convolution import Convolution


def with_shape(op: Node, what: str, x: Array, shape: tuple[Size, ...]) -> Array:
    """Check that an operand has the shape that follows from the other operands, and return it under that shape."""
    op.require_equal(f"dimensions in {what}", x.rank, len(shape))
    for axis, (actual, wanted) in enumerate(zip(x.shape, shape)):
        op.require_equal(f"elements along axis {axis} of {what}", actual, wanted)
    return x if x.shape == shape else op.map(shape, x.at, x.dtype)


def check_filters(op: Node, x: Array, weight: Array, kernel_shape: Ints, group: int) -> None:
    op.require_equal("dimensions in its weight", weight.rank, max(x.rank, 3))
    for actual, wanted in zip(
        weight.shape[2:], per_axis(op, "kernel_shape", kernel_shape or weight.shape[2:], x.rank - 2, 1)
    ):
        op.require_equal("taps along an axis of its weight", actual, wanted)
    if group < 1:
        raise op.invalid(f"has {group} groups")
    op.require_equal("filters left over from its groups", weight.shape[0] % group, 0)


def with_bias(op: Node, total: Array, bias: Array | None, dtype: str) -> Array:
    op = op.giving((total.shape, dtype))
    if not bias:
        return op.finish(total)
    shift = with_shape(op, "its bias", bias, total.shape[1:2])
    return op.result(lambda index: total.at(index) + shift.at(index[1:2], op.compute))


@lowers("Conv")
def convolution(
    op: Node,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Lower a `Conv`. The quantized convolutions call it too, on i32 operands less their zero points."""
    check_filters(op, x, weight, kernel_shape, group)
    window = Window.of(op, x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    x = with_shape(op, "its input", x, (x.shape[0], weight.shape[1] * group, *x.shape[2:]))
    op = op.giving(((x.shape[0], weight.shape[0], *window.counts(op)), x.dtype))
    ways = Convolution(op, window.strides, window.before, window.dilations, group, window.after)
    return with_bias(op, ways.output(x, weight, op.shape), bias, x.dtype)


@lowers("ConvTranspose")
def transposed_convolution(
    op: Node,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    check_filters(op, x, weight, kernel_shape, group)
    window, rank = Window.of(op, x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad), x.rank - 2
    x = with_shape(op, "its input", x, (x.shape[0], weight.shape[0], *x.shape[2:]))
    extra = per_axis(op, "output_padding", output_padding, rank, 0)
    full = [(n - 1) * s + span + more for n, s, span, more in zip(window.space, window.strides, window.spans, extra)]
    if output_shape:
        space = per_axis(op, "output_shape", output_shape[2 * (len(output_shape) == x.rank) :], rank, 0)
    elif auto_pad.startswith("SAME"):
        space = tuple(poly.minimum(n * stride, limit) for n, stride, limit in zip(window.space, window.strides, full))
    else:
        space = tuple(n - before - after for n, before, after in zip(full, window.before, window.after))
    if output_shape or auto_pad.startswith("SAME"):
        window = window.with_padding([poly.maximum(n - kept, 0) for n, kept in zip(full, space)], auto_pad)
    if any(poly.at_most(size, -1) for size in space):
        raise op.invalid("has more padding than output")
    op = op.giving(((x.shape[0], weight.shape[1] * group, *space), x.dtype))
    ways = Convolution(op, window.strides, window.before, window.dilations, group)
    return with_bias(op, ways.input(x, weight, op.shape), bias, x.dtype)
