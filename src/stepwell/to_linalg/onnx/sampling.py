"""Operators that read an image between its pixels, at places that are given by data."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import resolve
from stepwell.to_linalg.builder.op import Array, Position, scalar
from stepwell.to_linalg.onnx.convolution import check_filters, require_equal, with_bias, with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.resizing import ceil, clamp, cubic, floor, pixel, require_pixels
from stepwell.to_linalg.onnx.window import Ints, Window
from stepwell.to_linalg.ops.indexing import positions

Tap = tuple[Expr, Expr]  # a whole coordinate, and its weight


def _linear(at: Expr) -> list[Tap]:
    return [(floor(at), 1 - (at - floor(at))), (floor(at) + 1, at - floor(at))]


def _cubic(at: Expr) -> list[Tap]:
    return [(floor(at) + step, cubic(abs(at - floor(at) - step), -0.75)) for step in (-1, 0, 1, 2)]


def _nearest(at: Expr) -> list[Tap]:
    return [(apply("math.roundeven", at), at.like(1))]


def _terms(x: Array, leading: Position, taps: Sequence[Sequence[Tap]], zeros: bool) -> list[Expr]:
    """The weighted pixels around a place. One outside the image is zero, or else the nearest one inside."""
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        value = x.at([*leading, *map(pixel, places, x.shape[2:])], places[0].type)
        for place, size in zip(places, x.shape[2:]) if zeros else ():
            value = select(compare("ge", place, 0) & compare("lt", place, scalar(size, place.type)), value, 0)
        terms.append(value * functools.reduce(operator.mul, weights))
    return terms


def _total(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def _reflected(at: Expr, size: Expr, align_corners: int) -> Expr:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    distance = abs(at - low)
    within = distance - floor(distance / (2 * span)) * (2 * span)
    return select(compare("gt", span, 0), select(compare("gt", within, span), 2 * span - within, within) + low, 0)


@lowers("GridSample")
def grid_sample(
    op: Node, x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    filters: dict[str, Callable[[Expr], list[Tap]]] = {"linear": _linear, "cubic": _cubic, "nearest": _nearest}
    mode = mode.removeprefix("bi")
    if mode not in filters or padding_mode not in ("zeros", "border", "reflection") or x.rank < 3:
        raise op.invalid("has an unknown mode or padding_mode, or an input with no spatial dimension")
    if not is_float(x.dtype):
        raise op.unsupported(f"samples elements of type {dtypes.NAMES[x.dtype]}, which is not supported")
    if x.rank > (5 if mode == "cubic" else 8):
        raise op.unsupported(f"interpolates in {x.rank - 2} dimensions, which is not supported")
    require_equal(op, "dimensions in its grid", grid.rank, x.rank)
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
        lambda i: _total(_terms(x, i[:2], [taps(i, axis) for axis in range(2, x.rank)], padding_mode == "zeros"))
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
    """Sample every tap of every window, and then take a product of matrices."""
    check_filters(op, x, weight, kernel_shape, group)
    window = Window.of(op, x.shape[2:], weight.shape[2:], strides, dilations, pads)
    batch, channels, rank, dtype = x.shape[0], weight.shape[1] * group, x.rank - 2, dtypes.widened(x.dtype)
    counts, area = window.counts(op), poly.product(window.size)
    if offset_group < 1:
        raise op.invalid(f"has {offset_group} offset groups")
    require_equal(op, "channels left over from its offset groups", channels % offset_group, 0)
    require_pixels(op, poly.product(window.space), poly.product(counts))
    x, share = with_shape(op, "its input", x, (batch, channels, *window.space)), channels // offset_group
    offset = with_shape(op, "its offsets", offset, (batch, offset_group * area * rank, *counts))
    mask = mask and with_shape(op, "its mask", mask, (batch, offset_group * area, *counts))

    def sample(index: Shape) -> Expr:
        (n, part, channel), taps, at = index[:3], index[3:-rank], index[-rank:]
        row = part * area + poly.linearize(taps, window.size)
        places = [
            scalar(place, dtype) + offset.at([n, row * rank + axis, *at], dtype)
            for axis, place in enumerate(window.position(at, taps))
        ]
        value = _total(_terms(x, [n, part * share + channel], list(map(_linear, places)), zeros=True))
        return value * mask.at([n, row, *at], dtype) if mask else value

    depth, pixels = weight.shape[1] * area, poly.product(counts)
    columns = op.map([batch, offset_group, share, *window.size, *counts], sample).reshape([batch, group, depth, pixels])
    rows = weight.reshape([group, weight.shape[0] // group, depth])
    total = op.reduce(
        "sum",
        [batch, *rows.shape[:2], pixels],
        [depth],
        dtype,
        lambda i, k: columns.at([*i[:2], *k, i[3]]) * rows.at([*i[1:3], *k], dtype),
    )
    return with_bias(op, total.reshape([batch, weight.shape[0], *counts]), bias, x.dtype)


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
    require_equal(op, "dimensions in its input", x.rank, 4)
    require_equal(op, "dimensions in its batch_indices", batch_indices.rank, 1)
    rois = with_shape(op, "its rois", rois, (batch_indices.shape[0], 4))
    op = op.giving(((rois.shape[0], x.shape[1], *bins), x.dtype))
    require_pixels(op, poly.product(x.shape[2:]), rois.shape[0])
    image, dtype = positions(op, batch_indices, x.shape[0], "IndexError"), op.compute

    def extent(roi: Size, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where a region starts along an axis, the length of its bins, and the number of samples along each."""
        shift = 0.5 * (transform == "half_pixel")
        start, end = (rois.at([roi, corner - axis], dtype) * spatial_scale - shift for corner in (1, 3))
        length = (end - start if shift else dtypes.extremum("max", end - start, end.like(1), dtype)) / bins[axis]
        return start, length, end.like(sampling_ratio) if sampling_ratio > 0 else clamp(ceil(length), 0, 2.0**24)

    def longest(axis: int) -> Expr:
        max_samples = op.reduce("max", (), rois.shape[:1], dtype, lambda _, roi: extent(roi[0], axis)[2])
        return dtypes.convert(clamp(max_samples.at(()), 1, 2.0**24), dtype, "i64")

    def term(index: Shape, samples: Shape) -> Expr:
        taps, counts, inside = [], scalar(True, "i1"), scalar(True, "i1")
        for axis, sample in enumerate(samples):
            (start, length, count), size = extent(index[0], axis), scalar(x.shape[2 + axis], dtype)
            at = start + scalar(index[2 + axis], dtype) * length + (scalar(sample, dtype) + 0.5) * length / count
            counts &= compare("lt", scalar(sample, dtype), count)
            inside &= compare("ge", at, -1) & compare("le", at, size)
            taps.append(_linear(clamp(at, 0, size - 1)))
        terms = _terms(x, [image(index[:1]), index[1]], taps, zeros=False)
        value = functools.reduce(lambda a, b: dtypes.combine(kind, a, b, dtype), terms)
        return select(counts, select(inside, value, 0), dtypes.neutral(kind, dtype))

    kind = "sum" if mode == "avg" else "max"
    grid = (sampling_ratio,) * 2 if sampling_ratio > 0 else resolve(op, [longest(0), longest(1)], low=1)
    total = op.reduce(kind, op.shape, grid, dtype, term)

    def value(index: Shape) -> Expr:
        count = extent(index[0], 0)[2] * extent(index[0], 1)[2]
        return select(compare("gt", count, 0), total.at(index) / count if mode == "avg" else total.at(index), 0)

    return op.result(value)
