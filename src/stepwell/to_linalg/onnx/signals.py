"""Fourier transforms, and the mel scale."""

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect, resolve
from stepwell.to_linalg.builder.op import Array, scalar, word
from stepwell.to_linalg.onnx.arguments import by_axis, checked_axes, product, single
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import floats_only, number
from stepwell.to_linalg.ops import fourier


def _length(op: Node, x: Array) -> Size:
    value = single(op, x, "a length", "i64")
    expect(op, compare("gt", value, 0), "has a length that is not positive")
    return resolve(op, [value], low=1)[0]


def _transform(op: Node, x: Array, length: Size, inverse: int, onesided: int) -> Array:
    """The Fourier transform along the second of some dimensions."""
    if x.shape[-1] not in (1, 2):
        raise op.invalid(f"has a last dimension of {x.shape[-1]}, which is neither 1 (real) nor 2 (complex)")
    half = "" if not onesided else "input" if inverse else "result"
    return fourier.transform(op, x, 1, length, bool(inverse), half, 1 / scalar(length, "f64") if inverse else None)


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
    result = _transform(op, x.reshape((*around, x.shape[-1])), size, inverse, onesided)
    return op.giving(((*shape, result.shape[-1]), x.dtype)).finish(result)


@lowers("STFT")
def short_time_transform(
    op: Node, x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int = 1
) -> Array:
    floats_only(op, x)
    x = x.reshape((*x.shape, 1)) if x.rank == 2 else x  # a real signal, as PyTorch exports it
    if x.rank != 3 or (window and window.rank != 1):
        raise op.invalid("needs a signal of rank 2 or 3, and a window of rank 1")
    (batch, samples, parts), hop, dtype = x.shape, _length(op, step), dtypes.widened(x.dtype)
    size = window.shape[0] if window else _length(op, length) if length else samples
    if window and length:
        op.same_size([size, _length(op, length)], "lengths of its window and of its frames")
    op.require(expr.before(size - 1, samples))
    frames, count = poly.maximum(samples - size, 0) // hop + 1, size // 2 + 1 if onesided else size

    def sample(index: Shape) -> Expr:
        value = x.at((index[0], index[1] * hop + index[2], index[3]), dtype)
        return value * window.at(index[2:3], dtype) if window else value

    framed = op.map((batch, frames, size, parts), sample).reshape((batch * frames, size, 1, parts))
    return op.giving(((batch, frames, count, 2), x.dtype)).finish(_transform(op, framed, size, 0, onesided))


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
