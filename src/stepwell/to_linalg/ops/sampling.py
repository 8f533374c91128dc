"""Read an image between its pixels, at places that are given by data: regions of interest, and deformed windows."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, resolve
from stepwell.to_linalg.builder.op import Array, Op, Position, scalar
from stepwell.to_linalg.ops.indexing import positions
from stepwell.to_linalg.ops.lowering import lowers

Tap: TypeAlias = tuple[Expr, Expr]  # a whole coordinate, and its weight
MOST_SAMPLES = 2.0**24  # along one side of a bin, which f32 can still count


def floor(x: Expr) -> Expr:
    return apply("math.floor", x)


def ceil(x: Expr) -> Expr:
    return apply("math.ceil", x)


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    """Limit a value to a range. A NaN becomes `low`."""
    return select(compare("gt", x, low), select(compare("lt", x, high), x, high), low)


def pixel(x: Expr, size: Size) -> Expr:
    """A whole coordinate as an index, which is always in range."""
    whole = apply("arith.fptosi", clamp(x, 0, 2.0**60), type="i64")
    return apply("arith.index_cast", apply("arith.minsi", whole, scalar(size - 1, "i64")), type="index")


def require_pixels(op: Op, old: Size, new: Size) -> None:
    if old == 0 and poly.at_most(1, new):
        raise op.invalid("samples an empty image")
    op.require(expr.before(0, old) | expr.before(new, 1))


def linear_taps(at: Expr) -> list[Tap]:
    return [(floor(at), 1 - (at - floor(at))), (floor(at) + 1, at - floor(at))]


def weighted_pixels(x: Array, leading: Position, taps: Sequence[Sequence[Tap]], zeros: bool) -> list[Expr]:
    """The weighted pixels around a place. One outside the image is zero, or else the nearest one inside."""
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        value = x.at([*leading, *map(pixel, places, x.shape[2:])], places[0].type)
        for place, size in zip(places, x.shape[2:]) if zeros else ():
            value = select(compare("ge", place, 0) & compare("lt", place, scalar(size, place.type)), value, 0)
        terms.append(value * functools.reduce(operator.mul, weights))
    return terms


def interpolated(x: Array, leading: Position, taps: Sequence[Sequence[Tap]], zeros: bool) -> Expr:
    return functools.reduce(operator.add, weighted_pixels(x, leading, taps, zeros))


def deformed_products(
    op: Op, x: Array, weight: Array, offset: Array, mask: Array | None, place: Callable[[Shape, Shape], Sequence[Size]]
) -> Array:
    """A deformable convolution without its bias: sample every tap of every window, and take a product of matrices.

    `place` gives a tap's undeformed position, from those of its window and of the tap in it.
    """
    (batch, channels, *space), rank, dtype = x.shape, x.rank - 2, dtypes.widened(x.dtype)
    counts, area = offset.shape[2:], poly.product(weight.shape[2:])
    groups, offset_groups = channels // weight.shape[1], offset.shape[1] // (area * rank)
    require_pixels(op, poly.product(space), poly.product(counts))
    share = channels // offset_groups

    def sample(index: Shape) -> Expr:
        (n, part, channel), taps, at = index[:3], index[3:-rank], index[-rank:]
        row = part * area + poly.linearize(taps, weight.shape[2:])
        places = [
            scalar(start, dtype) + offset.at([n, row * rank + axis, *at], dtype)
            for axis, start in enumerate(place(at, taps))
        ]
        # An infinite offset is as far outside as any, but its weights would be NaNs.
        places = [select(compare("gt", abs(place), 2.0**60), -2, place) for place in places]
        value = interpolated(x, [n, part * share + channel], list(map(linear_taps, places)), zeros=True)
        return value * mask.at([n, row, *at], dtype) if mask else value

    depth, pixels = weight.shape[1] * area, poly.product(counts)
    columns = op.map([batch, offset_groups, share, *weight.shape[2:], *counts], sample)
    columns, rows = (
        columns.reshape([batch, groups, depth, pixels]),
        weight.reshape([groups, weight.shape[0] // groups, depth]),
    )
    total = op.reduce(
        "sum",
        [batch, *rows.shape[:2], pixels],
        [depth],
        dtype,
        lambda i, k: columns.at([*i[:2], *k, i[3]]) * rows.at([*i[1:3], *k], dtype),
    )
    return total.reshape([batch, weight.shape[0], *counts])


@lowers("torchvision.deform_conv2d")
def deformable_convolution(
    op: Op, x: Array, weight: Array, offset: Array, mask: Array, bias: Array, *rest: int
) -> Array:
    strides, pads, dilations, (groups, offset_groups, has_mask) = rest[:2], rest[2:4], rest[4:6], rest[6:]
    taps = offset_groups * poly.product(weight.shape[2:])
    needed = [(x.shape[1], weight.shape[1] * groups), (x.shape[1] % offset_groups, 0), (weight.shape[0] % groups, 0)]
    needed += [(poly.product(bias.shape), weight.shape[0])]
    needed += zip(offset.shape, (x.shape[0], 2 * taps, *op.shape[2:]))
    needed += zip(mask.shape, (x.shape[0], taps, *op.shape[2:])) if has_mask else ()
    for actual, wanted in needed:
        expect(
            op, expr.equal(actual, wanted), "has an input, a weight, a bias, offsets or a mask that do not fit together"
        )

    def place(window: Shape, tap: Shape) -> list[Size]:
        return [i * stride + k * step - pad for i, k, stride, step, pad in zip(window, tap, strides, dilations, pads)]

    total = deformed_products(op, x, weight, offset, mask if has_mask else None, place)
    return op.result(lambda index: total.at(index) + bias.at(index[1:2], op.compute))


@dataclass(frozen=True)
class Regions:
    """Boxes in a batch of images, each of which is pooled to a grid of bins."""

    images: Array  # the number of each box's image
    corners: Array  # `[box, 4]`: left, top, right and bottom
    scale: float  # from the corners to pixels
    is_aligned: bool  # whether the centres of pixels lie at halves
    samples: int  # along each side of a bin, or at most 0 for as many as it has pixels


def align_regions(op: Op, x: Array, regions: Regions, kind: str) -> Array:
    """The mean, if `kind` is "sum", or the "max" of each bin's samples. The result is `[box, channel, row, column]`."""
    count, bins, dtype = op.shape[0], op.shape[2:], op.compute
    require_pixels(op, poly.product(x.shape[2:]), count)
    image = positions(op, regions.images, x.shape[0], "IndexError")

    def extent(box: Size, axis: int) -> tuple[Expr, Expr, Expr]:
        """Where a region starts along an axis, the length of its bins, and the number of samples along each."""
        shift = 0.5 * regions.is_aligned
        start, end = (regions.corners.at([box, corner - axis], dtype) * regions.scale - shift for corner in (1, 3))
        span = end - start if shift else dtypes.extremum("max", end - start, end.like(1), dtype)
        length = span / scalar(bins[axis], dtype)
        return start, length, end.like(regions.samples) if regions.samples > 0 else clamp(ceil(length), 0, MOST_SAMPLES)

    def longest(axis: int) -> Expr:
        max_samples = op.reduce("max", (), [count], dtype, lambda _, box: extent(box[0], axis)[2])
        return dtypes.convert(clamp(max_samples.at(()), 1, MOST_SAMPLES), dtype, "i64")

    def term(index: Shape, samples: Shape) -> Expr:
        taps, counts, inside = [], scalar(True, "i1"), scalar(True, "i1")
        for axis, sample in enumerate(samples):
            (start, length, count), size = extent(index[0], axis), scalar(x.shape[2 + axis], dtype)
            at = start + scalar(index[2 + axis], dtype) * length + (scalar(sample, dtype) + 0.5) * length / count
            counts &= compare("lt", scalar(sample, dtype), count)
            inside &= compare("ge", at, -1) & compare("le", at, size)
            taps.append(linear_taps(clamp(at, 0, size - 1)))
        terms = weighted_pixels(x, [image(index[:1]), index[1]], taps, zeros=False)
        value = functools.reduce(lambda a, b: dtypes.combine(kind, a, b, dtype), terms)
        return select(counts, select(inside, value, 0), dtypes.neutral(kind, dtype))

    grid = (regions.samples,) * 2 if regions.samples > 0 else resolve(op, [longest(0), longest(1)], low=1)
    total = op.reduce(kind, op.shape, grid, dtype, term)

    def value(index: Shape) -> Expr:
        count = extent(index[0], 0)[2] * extent(index[0], 1)[2]
        return select(compare("gt", count, 0), total.at(index) / count if kind == "sum" else total.at(index), 0)

    return op.result(value)


@lowers("torchvision.roi_align")
def roi_align(
    op: Op, x: Array, boxes: Array, scale: float, rows: Size, columns: Size, samples: int, aligned: bool
) -> Array:
    images = op.map(boxes.shape[:1], lambda index: boxes.at((*index, 0), "i64"))
    corners = op.map((boxes.shape[0], 4), lambda index: boxes.at((index[0], index[1] + 1)))
    return align_regions(op, x, Regions(images, corners, scale, aligned, samples), "sum")
