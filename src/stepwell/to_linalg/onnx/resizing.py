"""Resizing, one axis at a time: a table has the pixels that each new one reads, and their weights."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import folded, resolve, sizes, vector
from stepwell.to_linalg.builder.op import Array, scalar, with_item
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.ops.sampling import ceil, clamp, floor, pixel, require_pixels


def cubic(distance: Expr, a: float) -> Expr:
    """Keys' cubic filter."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return select(compare("le", distance, 1), near, select(compare("lt", distance, 2), far, 0))


def _real(value: Size | float) -> Expr:
    return scalar(value, "f64")


def _single(x: Expr) -> Expr:
    """Round to f32, in which ONNX's runtimes find sizes and nearest pixels."""
    return dtypes.convert(dtypes.convert(x, "f64", "f32"), "f32", "f64")


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Size
    new: Size
    scale: Expr
    start: Expr
    end: Expr

    def source(self, op: Node, transform: str, i: Size) -> Expr:
        """The old coordinate of a new pixel."""
        x, old, new = _real(i), _real(self.old), _real(self.new)
        centered, is_single = (x + 0.5) / self.scale - 0.5, compare("le", new, 1)
        span = (self.end - self.start) * (old - 1)
        formulas = {
            "half_pixel": centered,
            "half_pixel_symmetric": old / 2 * (1 - new / (self.scale * old)) + centered,
            "pytorch_half_pixel": select(is_single, 0, centered),
            "align_corners": select(is_single, 0, x * (old - 1) / (new - 1)),
            "asymmetric": x / self.scale,
            "tf_half_pixel_for_nn": (x + 0.5) / self.scale,
            "tf_crop_and_resize": self.start * (old - 1) + select(is_single, span / 2, x * span / (new - 1)),
        }
        if transform not in formulas:
            raise op.invalid(f"has an unknown coordinate_transformation_mode {transform!r}")
        return _single(formulas[transform])


_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
}


def _nearest(op: Node, x: Array, axes: Sequence[_Axis], transform: str, rounding: str) -> Array:
    def table(axis: _Axis) -> Array:
        def position(index: Shape) -> Expr:
            source = axis.source(op, transform, index[0])
            # Before opset 11 there was no choice: up when shrinking, and else down.
            old = select(compare("lt", axis.scale, 1), ceil(source), floor(source))
            return apply(
                "arith.index_cast", pixel(_ROUNDINGS[rounding](source) if op.opset > 10 else old, axis.old), type="i64"
            )

        return op.map([axis.new], position)

    tables = {axis.number: table(axis) for axis in axes}
    return op.result(
        lambda index: x.at(
            [
                apply("arith.index_cast", tables[n].at([i]), type="index") if n in tables else i
                for n, i in enumerate(index)
            ]
        )
    )


def _filtered(
    op: Node, x: Array, axis: _Axis, transform: str, a: float | None, antialias: int, exclude_outside: int
) -> Array:
    """Interpolate along one axis: linearly, or with the cubic filter of coefficient `a`."""
    radius, dtype = 1 if a is None else 2, op.compute if expr.is_float(op.dtype) else "f64"
    zoom = clamp(axis.scale, 2.0**-40, 1) if antialias else _real(1)
    (reach,) = resolve(op, [dtypes.convert(ceil(radius / zoom), "f64", "i64")], low=1) if antialias else (radius,)

    def place(i: Size, tap: Size) -> Expr:
        return floor(axis.source(op, transform, i)) + _real(tap + 1 - reach)

    def weight(index: Shape) -> Expr:
        distance = abs(place(*index) - axis.source(op, transform, index[0])) * zoom
        strength = clamp(1 - distance, 0, 1) if a is None else cubic(distance, a)
        inside = compare("ge", place(*index), 0) & compare("lt", place(*index), _real(axis.old))
        return select(inside, strength, 0) if exclude_outside else strength

    raw = op.map([axis.new, 2 * reach], weight)
    totals = op.reduce("sum", [axis.new], [2 * reach], "f64", lambda i, tap: raw.at(i + tap))
    weights = op.map(raw.shape, lambda i: dtypes.convert(raw.at(i) / totals.at(i[:1]), "f64", dtype))
    places = op.map(raw.shape, lambda i: apply("arith.index_cast", pixel(place(*i), axis.old), type="i64"))

    def term(index: Shape, tap: Shape) -> Expr:
        at = (index[axis.number], *tap)
        return x.at(
            with_item(index, axis.number, apply("arith.index_cast", places.at(at), type="index")), dtype
        ) * weights.at(at)

    shape = with_item(x.shape, axis.number, axis.new)
    if antialias:
        return op.reduce("sum", shape, [2 * reach], dtype, term)
    return op.map(shape, lambda i: functools.reduce(operator.add, (term(i, (tap,)) for tap in range(2 * radius))))


def _floats(op: Node, what: str, x: Array, count: int) -> list[Expr]:
    op.require_equal(f"items in its {what}", poly.product(x.shape), count)
    values = [x.reshape([count]).at([number], "f64") for number in range(count)]
    return [value if isinstance(value, Expr) else _real(value) for value in folded(op, values)]


def _scaled(op: Node, old: Size, scale: Expr) -> Size:
    if isinstance(scale, expr.Const):
        if not 0 < scale.value < math.inf:
            raise op.invalid(f"has the scale {scale.value}")
        above, below = scale.value.as_integer_ratio()
        if below <= 64:  # so the product is exact
            return old * above // below
    return resolve(op, [dtypes.convert(_single(_real(old) * scale), "f64", "i64")])[0]


@lowers("Resize")
def resize(
    op: Node,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    lengths: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    if op.opset <= 10:
        scales, transform = roi, "asymmetric"
    scales, lengths = (given if given and given.tensor.count != 0 else None for given in (scales, lengths))
    dims = [op.axis(axis, x.rank) for axis in axes or range(x.rank)]
    if mode not in ("nearest", "linear", "cubic") or nearest_mode not in _ROUNDINGS or len(set(dims)) < len(dims):
        raise op.invalid("has an unknown mode or nearest_mode, or a repeated axis")
    if policy not in ("stretch", "not_larger", "not_smaller"):
        raise op.invalid(f"has an unknown keep_aspect_ratio_policy {policy!r}")
    old = [x.shape[dim] for dim in dims]
    if lengths and not scales:
        new = sizes(op, lengths)
        op.require_equal("items in its sizes", len(new), len(dims))
        factors = [_real(1) if a == b else _real(b) / _real(a) for a, b in zip(old, new)]
        if policy != "stretch":
            kind = "min" if policy == "not_larger" else "max"
            factors = [functools.reduce(lambda a, b: dtypes.extremum(kind, a, b, "f64"), factors)] * len(dims)
            new = resolve(op, [dtypes.convert(_real(size) * factors[0] + 0.5, "f64", "i64") for size in old])
    elif scales and not lengths:
        factors = _floats(op, "scales", scales, len(dims))
        new = tuple(_scaled(op, size, factor) for size, factor in zip(old, factors))
    else:
        raise op.invalid("needs either scales or sizes")
    crops = transform == "tf_crop_and_resize"
    if any(poly.at_most(size, -1) for size in new) or (crops and not roi):
        raise op.invalid("has a negative size, or crops with no roi")
    whole = [_real(0)] * len(dims) + [_real(1)] * len(dims)
    box = _floats(op, "roi", roi, len(whole)) if crops and roi else whole
    every = map(_Axis, dims, old, new, factors, box, box[len(dims) :])
    moved = [a for a in every if (a.old, a.scale, a.start, a.end) != (a.new, _real(1), _real(0), _real(1))]
    for axis in moved:
        require_pixels(op, axis.old, axis.new)
    op = op.giving(([dict(zip(dims, new)).get(dim, size) for dim, size in enumerate(x.shape)], x.dtype))
    if mode == "nearest":
        x = _nearest(op, x, moved, transform, nearest_mode)
    for axis in moved[::-1] if mode != "nearest" else ():
        x = _filtered(op, x, axis, transform, cubic_coeff_a if mode == "cubic" else None, antialias, exclude_outside)

    def value(index: Shape) -> Expr:
        resized = x.at(index)
        if x.dtype != op.dtype and not expr.is_float(op.dtype):
            resized = dtypes.convert(
                clamp(apply("math.roundeven", resized), *dtypes.limits(op.dtype)), x.dtype, op.dtype
            )
        for axis in moved if crops else ():
            source = axis.source(op, transform, index[axis.number])
            outside = compare("lt", source, 0) | compare("gt", source, _real(axis.old - 1))
            resized = select(outside, extrapolation_value, resized)
        return resized

    return op.result(value)


@lowers("Upsample")
def upsample(
    op: Node,
    x: Array,
    factors: Array | None = None,
    *,
    height_scale: float = 1,
    mode: str = "nearest",
    scales: Sequence[float] | None = None,
    width_scale: float = 1,
) -> Array:
    factors = factors or vector(op, scales or [1, 1, height_scale, width_scale], "f32")
    return resize(replace(op, opset=10), x, factors, mode=mode.removeprefix("bi"))
