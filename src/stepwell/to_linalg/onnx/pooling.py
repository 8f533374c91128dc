"""Pooling in any number of dimensions, its inverses, and the response norm, whose window runs across channels."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import sizes
from stepwell.to_linalg.builder.op import Array, scalar, with_item
from stepwell.to_linalg.onnx.convolution import with_shape
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.window import Ints, Window
from stepwell.to_linalg.ops.pooling import largest
from stepwell.to_linalg.ops.reductions import Reduction
from stepwell.to_linalg.ops.scatter import scatter


def _pooled(op: Node, x: Array, window: Window) -> Node:
    return op.giving(((*x.shape[:2], *window.counts(op)), x.dtype))


@lowers("MaxPool")
def max_pool(
    op: Node,
    x: Array,
    *,
    kernel_shape: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> list[Array]:
    window = Window.of(op, x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    op = _pooled(op, x, window)
    read = functools.partial(window.read, x, fill=dtypes.limits(op.compute)[0], dtype=op.compute)

    def candidate(index: Shape, taps: Shape) -> tuple[Expr, Size, Expr]:
        position, step = window.position(index[2:], taps), -1 if storage_order else 1
        inside = functools.reduce(operator.and_, map(expr.in_bounds, position, window.space))
        offset = poly.linearize([*index[:2], *position[::step]], [*x.shape[:2], *window.space[::step]])
        return read(index, taps), offset, inside

    values = op.finish(op.reduce("max", op.shape, window.size, op.compute, read))
    return [values, largest(op, window.size, candidate)[1]] if op.outputs > 1 else [values]


@lowers("AveragePool")
def average_pool(
    op: Node,
    x: Array,
    *,
    kernel_shape: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window = Window.of(op, x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    op = _pooled(op, x, window)
    # What `ceil_mode` adds past the padding counts in ONNX's reference, but not in ONNX Runtime or PyTorch, whose
    # exported models mean the latter. They have no dilation, so with one nothing says which is meant.
    if (
        count_include_pad
        and set(window.dilations) != {1}
        and op.shape[2:] != replace(window, ceil_mode=False).counts(op)
    ):
        raise op.unsupported("counts the padding of dilated windows that overhang it, on which runtimes disagree")
    total = op.reduce("sum", op.shape, window.size, op.compute, lambda i, taps: window.read(x, i, taps, 0, op.compute))

    def covered(axis: int, start: Size) -> Size:
        before, after, dilation = window.before[axis], window.after[axis], window.dilations[axis]
        if not window.ceil_mode and (count_include_pad or (before, after) == (0, 0)):
            return window.size[axis]
        end = window.space[axis] + (after if count_include_pad else 0)
        skipped = 0 if count_include_pad else poly.ceil_div(poly.maximum(-start, 0), dilation)
        return poly.ceil_div(poly.maximum(poly.minimum(end - start, window.spans[axis]), 0), dilation) - skipped

    def value(index: Shape) -> Expr:
        starts = window.position(index[2:], [0] * len(window.size))
        return total.at(index) / scalar(poly.product(map(covered, range(len(starts)), starts)), op.compute)

    return op.result(value)


def _power(x: Expr, exponent: float) -> Expr:
    if exponent in (1, 2):
        return x * x if exponent == 2 else x
    return apply("math.sqrt", x) if exponent == 0.5 else apply("math.powf", x, x.like(exponent))


def _norm(op: Node, p: float, sums: Callable[[Callable[[Expr], Expr]], Array]) -> Array:
    if p <= 0:
        raise op.invalid(f"has p={p}, which is not positive")
    total = sums(lambda value: _power(abs(value), p))
    return op.result(lambda index: _power(total.at(index), 1 / p))


@lowers("LpPool")
def lp_pool(
    op: Node,
    x: Array,
    *,
    kernel_shape: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: float = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window = Window.of(op, x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    op = _pooled(op, x, window)
    read = functools.partial(window.read, x, fill=0, dtype=op.compute)
    return _norm(op, p, lambda f: op.reduce("sum", op.shape, window.size, op.compute, lambda *at: f(read(*at))))


def _whole_images(op: Node, x: Array) -> tuple[Node, Reduction]:
    if x.rank < 2:
        raise op.invalid("takes an input with no channels")
    reduction = Reduction(op, x.shape, tuple(range(2, x.rank)))
    return op.giving((reduction.kept, x.dtype)), reduction


@lowers("GlobalAveragePool")
def global_average_pool(op: Node, x: Array) -> Array:
    op, reduction = _whole_images(op, x)
    return op.finish(reduction.mean(op.compute, lambda index: x.at(index, op.compute)))


@lowers("GlobalMaxPool")
def global_max_pool(op: Node, x: Array) -> Array:
    op, reduction = _whole_images(op, x)
    return op.finish(reduction.apply("max", op.compute, lambda index: x.at(index, op.compute)))


@lowers("GlobalLpPool")
def global_lp_pool(op: Node, x: Array, *, p: float = 2) -> Array:
    op, reduction = _whole_images(op, x)
    return _norm(op, p, lambda f: reduction.apply("sum", op.compute, lambda index: f(x.at(index, op.compute))))


@lowers("LRN")
def response_norm(op: Node, x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Array:
    if size < 1 or x.rank < 2:
        raise op.invalid("needs a positive size, and an input with channels")
    op = op.giving((x.shape, x.dtype))

    def square(index: Shape, taps: Shape) -> Expr:
        return _power(x.padded(with_item(index, 1, index[1] + taps[0] - (size - 1) // 2), [1], 0, op.compute), 2)

    total = op.reduce("sum", x.shape, [size], op.compute, square)
    return op.result(lambda index: x.at(index, op.compute) / _power(total.at(index) * (alpha / size) + bias, beta))


@lowers("MaxUnpool")
def max_unpool(
    op: Node,
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window = Window.of(op, x.shape[2:], kernel_shape, strides, None, pads)
    parts = zip(window.space, window.strides, window.size, window.before, window.after)
    space = [(n - 1) * stride + size - before - after for n, stride, size, before, after in parts]
    shape = sizes(op, output_shape) if output_shape else (*x.shape[:2], *space)
    op.require_equal("items in its output_shape", len(shape), x.rank)
    if any(poly.at_most(size, -1) for size in shape):
        raise op.invalid(f"would give the shape {list(shape)}")
    count, line = poly.product(shape), (1, poly.product(x.shape), 1)
    where = with_shape(op, "its indices", indices, x.shape).reshape(line)
    op.check(
        line,
        lambda index: compare("lt", where.at(index), scalar(count, "i64"), unsigned=True),
        "IndexError",
        "an index is out of range",
    )
    zeros = op.map([1, count, 1], lambda _: scalar(0, x.dtype), x.dtype)
    return scatter(op, zeros, where, x.reshape(line), None).reshape(shape)


@lowers("Col2Im")
def columns_to_image(
    op: Node,
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Fold columns back into an image, in which each pixel sums what every tap of a block puts there."""
    window = Window.of(op, sizes(op, image_shape), sizes(op, block_shape, low=1), strides, dilations, pads)
    op.require_equal("dimensions in its input", x.rank, 3)
    counts, area = window.counts(op), poly.product(window.size)
    channels = x.shape[1] // area
    op.require_equal("rows", x.shape[1], channels * area)
    op.require_equal("columns", x.shape[2], poly.product(counts))
    op = op.giving(((x.shape[0], channels, *window.space), x.dtype))
    if 0 in counts:
        return op.result(lambda _: scalar(0, x.dtype))

    def term(index: Shape, taps: Shape) -> Expr:
        block, hits = [], expr.const(1, "i1")
        for i, start, stride, count in zip(index[2:], window.position([0] * len(taps), taps), window.strides, counts):
            number, rest = poly.divide(poly.maximum(i - start, 0), stride)
            block.append(poly.minimum(number, count - 1))
            hits &= expr.in_bounds(i - start, count * stride) & expr.before(rest, 1)
        row = poly.linearize([index[1], *taps], [channels, *window.size])
        return select(hits, x.at([index[0], row, poly.linearize(block, counts)], op.compute), 0)

    for count in counts:
        op.require(expr.before(0, count))
    return op.finish(op.reduce("sum", op.shape, window.size, op.compute, term))
