"""Operators that read an image between its pixels, at places that are given by data."""

from collections.abc import Callable

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.convolution import check_filters, with_bias, with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.resizing import cubic
from stepwell.to_linalg.onnx.window import Ints, Window
from stepwell.to_linalg.ops.sampling import (
    Regions,
    Tap,
    align_regions,
    deformed_products,
    floor,
    interpolated,
    linear_taps,
    require_pixels,
)


def _cubic(at: Expr) -> list[Tap]:
    return [(floor(at) + step, cubic(abs(at - floor(at) - step), -0.75)) for step in (-1, 0, 1, 2)]


def _nearest(at: Expr) -> list[Tap]:
    return [(apply("math.roundeven", at), at.like(1))]


def _reflected(at: Expr, size: Expr, align_corners: int) -> Expr:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    distance = abs(at - low)
    within = distance - floor(distance / (2 * span)) * (2 * span)
    return select(compare("gt", span, 0), select(compare("gt", within, span), 2 * span - within, within) + low, 0)


@lowers("GridSample")
def grid_sample(
    op: Node, x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    filters: dict[str, Callable[[Expr], list[Tap]]] = {"linear": linear_taps, "cubic": _cubic, "nearest": _nearest}
    mode = mode.removeprefix("bi")
    if mode not in filters or padding_mode not in ("zeros", "border", "reflection") or x.rank < 3:
        raise op.invalid("has an unknown mode or padding_mode, or an input with no spatial dimension")
    if not is_float(x.dtype):
        raise op.unsupported(f"samples elements of type {dtypes.NAMES[x.dtype]}, which is not supported")
    if x.rank > (5 if mode == "cubic" else 8):
        raise op.unsupported(f"interpolates in {x.rank - 2} dimensions, which is not supported")
    op.require_equal("dimensions in its grid", grid.rank, x.rank)
    grid = with_shape(op, "its grid", grid, (x.shape[0], *grid.shape[1:-1], x.rank - 2))
    op = op.giving(((*x.shape[:2], *grid.shape[1:-1]), x.dtype))
    require_pixels(op, poly.product(x.shape[2:]), poly.product(op.shape))

    def taps(index: Shape, axis: int) -> list[Tap]:
        unit, size = grid.at([index[0], *index[2:], x.rank - 1 - axis], op.compute), scalar(x.shape[axis], op.compute)
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        axis_taps = filters[mode](at)
        if padding_mode == "reflection":
            return [(_reflected(at, size, align_corners), w) for at, w in axis_taps]
        return axis_taps

    return op.result(
        lambda i: interpolated(x, i[:2], [taps(i, axis) for axis in range(2, x.rank)], padding_mode == "zeros")
    )


@lowers("DeformConv")
def deformable_convolution(
    op: Node,
    x: Array,
    weight: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    check_filters(op, x, weight, kernel_shape, group)
    window = Window.of(op, x.shape[2:], weight.shape[2:], strides, dilations, pads)
    batch, channels, rank = x.shape[0], weight.shape[1] * group, x.rank - 2
    counts, area = window.counts(op), poly.product(window.size)
    if offset_group < 1:
        raise op.invalid(f"has {offset_group} offset groups")
    op.require_equal("channels left over from its offset groups", channels % offset_group, 0)
    x = with_shape(op, "its input", x, (batch, channels, *window.space))
    offset = with_shape(op, "its offsets", offset, (batch, offset_group * area * rank, *counts))
    mask = mask and with_shape(op, "its mask", mask, (batch, offset_group * area, *counts))
    return with_bias(op, deformed_products(op, x, weight, offset, mask, window.position), bias, x.dtype)


@lowers("RoiAlign")
def roi_align(
    op: Node,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
) -> Array:
    transform = coordinate_transformation_mode or ("half_pixel" if op.opset >= 16 else "output_half_pixel")
    bins = (output_height, output_width)
    if mode not in ("avg", "max") or transform not in ("half_pixel", "output_half_pixel") or min(bins) < 1:
        raise op.invalid("has an unknown mode, or an output with no pixels")
    op.require_equal("dimensions in its input", x.rank, 4)
    op.require_equal("dimensions in its batch_indices", batch_indices.rank, 1)
    rois = with_shape(op, "its rois", rois, (batch_indices.shape[0], 4))
    op = op.giving(((rois.shape[0], x.shape[1], *bins), x.dtype))
    regions = Regions(batch_indices, rois, spatial_scale, transform == "half_pixel", sampling_ratio)
    return align_regions(op, x, regions, "sum" if mode == "avg" else "max")
