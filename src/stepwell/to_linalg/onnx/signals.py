"""Fourier transforms, as products with a matrix, and the mel scale."""

import math

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, resolve
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.onnx.arguments import as_index, by_axis, checked_axes, product, single, word
from stepwell.to_linalg.onnx.lowering import Node, lowers, same_size
from stepwell.to_linalg.onnx.pointwise import floats_only, number

_LONGEST_STORED = 2048  # a longer transform's matrix would take over 100 MB, so it is read from one period instead


def _length(op: Node, x: Array) -> Size:
    value = single(op, x, "a length", "i64")
    expect(op, compare("gt", value, 0), "has a length that is not positive")
    return resolve(op, [value], low=1)[0]


def _transform(op: Node, x: Array, length: Size, count: Size, inverse: int, onesided: int) -> Array:
    """The first `count` results of a Fourier transform along the second of four dimensions.

    It is computed in f64, since every term adds its rounding error.
    """
    (before, given, after, parts), is_real = x.shape, bool(inverse and onesided)
    if parts not in (1, 2):
        raise op.invalid(f"has a last dimension of {parts}, which is neither 1 (real) nor 2 (complex)")
    op.require(expr.before(0, length))
    terms, period = poly.minimum(given, length // 2 + 1 if is_real else length), poly.maximum(length, 1)

    def wave(index: Shape) -> Expr:
        """What a term's real or imaginary part adds to a result's, at a phase."""
        phase, source, target = index
        angle = scalar(phase, "f64") * (2 * math.pi if inverse else -2 * math.pi) / scalar(period, "f64")
        sine = select(expr.equal(2 * phase, period), 0, apply("math.sin", angle))
        return select(
            expr.equal(source, target), apply("math.cos", angle), select(expr.before(source, target), sine, -sine)
        )

    def factor(index: Shape) -> Expr:
        term, source, result, target = index
        phase = apply("arith.remui", scalar(term, "i64") * scalar(result, "i64"), scalar(period, "i64"))
        value = waves.at((as_index(phase), source, target))
        if is_real:  # a term stands for its conjugate too
            value = select(expr.before(0, term) & expr.before(2 * term, length), value * 2, value)
        return value / scalar(period, "f64") if inverse else value

    waves = op.map((period, parts, 1 if is_real else 2), wave)
    is_stored = poly.at_most(length, _LONGEST_STORED)
    matrix = op.map((terms, parts, count, waves.shape[2]), factor).at if is_stored else factor
    return op.reduce(
        "sum",
        (before, count, after, waves.shape[2]),
        (terms, parts),
        "f64",
        lambda i, k: x.at((i[0], k[0], i[2], k[1]), "f64") * matrix((*k, i[1], i[3])),
    )


@lowers("DFT")
def fourier_transform(
    op: Node,
    x: Array,
    length: Array | None = None,
    given_axis: Array | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    floats_only(op, x)
    if x.rank < 2:
        raise op.invalid(f"has an input of rank {x.rank}")
    given = single(op, given_axis, "axis", "i64") if given_axis else word(axis if op.opset < 20 else -2)
    (dim,), signal = checked_axes(op, [given], x.rank), x.shape[:-1]
    expect(op, compare("lt", dim, len(signal)), "transforms the last axis, which holds the parts of a complex number")
    sides = [
        product(select(compare(side, dim, n), word(size), 1) for n, size in enumerate(signal))
        for side in ("gt", "eq", "lt")
    ]
    around = resolve(op, sides)
    size = _length(op, length) if length else 2 * (around[1] - 1) if inverse and onesided else around[1]
    count = size // 2 + 1 if onesided and not inverse else size
    shape = resolve(op, by_axis([dim], [count], signal))
    result = _transform(op, x.reshape((*around, x.shape[-1])), size, count, inverse, onesided)
    return op.giving(((*shape, result.shape[-1]), x.dtype)).finish(result)


@lowers("STFT")
def short_time_transform(
    op: Node, x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int = 1
) -> Array:
    floats_only(op, x)
    if x.rank != 3 or (window and window.rank != 1):
        raise op.invalid("needs a signal of rank 3, and a window of rank 1")
    (batch, samples, parts), hop = x.shape, _length(op, step)
    size = window.shape[0] if window else _length(op, length) if length else samples
    if window and length:
        same_size(op, [size, _length(op, length)], "lengths of its window and of its frames")
    op.require(expr.before(size - 1, samples))
    frames, count = poly.maximum(samples - size, 0) // hop + 1, size // 2 + 1 if onesided else size

    def sample(index: Shape) -> Expr:
        value = x.at((index[0], index[1] * hop + index[2], index[3]), "f64")
        return value * window.at(index[2:3], "f64") if window else value

    framed = op.map((batch, frames, size, parts), sample).reshape((batch * frames, size, 1, parts))
    return op.giving(((batch, frames, count, 2), x.dtype)).finish(_transform(op, framed, size, count, 0, onesided))


@lowers("MelWeightMatrix")
def mel_weights(
    op: Node, bins: Array, length: Array, rate: Array, lowest: Array, highest: Array, *, output_datatype: int = 1
) -> Array:
    count, size, dtype = _length(op, bins), _length(op, length), op.element_type(output_datatype)
    low, high = (apply("math.log1p", scalar(number(op, hertz), "f64") / 700) for hertz in (lowest, highest))

    def edge(index: Shape) -> Expr:
        """The bin of the spectrum in which one triangle peaks, and its neighbours end."""
        hertz = apply("math.expm1", low + (high - low) / scalar(count + 2, "f64") * scalar(index[0], "f64")) * 700
        return apply("math.floor", hertz * scalar(size + 1, "f64") / scalar(number(op, rate), "f64"))

    def weight(index: Shape) -> Expr:
        here, (left, peak, right) = scalar(index[0], "f64"), (edges.at([index[1] + n]) for n in range(3))
        slope = select(compare("lt", here, peak), (here - left) / (peak - left), (right - here) / (right - peak))
        value = select(compare("eq", here, peak), 1, select(compare("gt", slope, 0), slope, 0))
        return dtypes.convert(value, "f64", dtype)

    edges = op.map([count + 2], edge)
    return op.map((size // 2 + 1, count), weight, dtype)
