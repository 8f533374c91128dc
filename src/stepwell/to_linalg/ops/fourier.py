"""Discrete Fourier transforms of any length, in time n log n.

A length is factored, as in Cooley and Tukey's algorithm. Each factor is a product with a small matrix, so that the
arithmetic runs in the kernels that every target has tuned best. The pass that rotates the results between two products
also does the work of one more tiny factor. A length with a large prime factor, or one that is open, becomes a
convolution of a convenient length, by Bluestein's identity.

A signal is an array `[before, position, after, part]`, with one part if it is real and two if it is complex.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, as_index, scalar, with_item, word
from stepwell.to_linalg.ops.complex_math import Number, choose

LANES = 16  # of the widest vector
LARGEST_TINY_FACTOR = 5
LARGEST_FACTOR = 256  # past this, a prime's own product takes longer than Bluestein's convolution
LEAST_HALVED = 64  # a real signal this long is transformed as a complex one of half its length
LONGEST_OPEN_PRODUCT = 512  # an open length up to this is one product, with a matrix that each call computes


def _root(turns: Expr, period: Expr, sign: int, dtype: str) -> Number:
    """The root of unity `exp(sign 2 pi i turns / period)`, for integers. It is exact on the axes."""
    phase = apply("arith.remui", turns, period)
    angle = scalar(phase, "f64") * (sign * math.tau) / scalar(period, "f64")
    is_real = compare("eq", phase * 2, period)
    is_imaginary = compare("eq", phase * 4, period) | compare("eq", phase * 4, period * 3)
    parts = select(is_imaginary, 0, apply("math.cos", angle)), select(is_real, 0, apply("math.sin", angle))
    return Number(*(dtypes.convert(part, "f64", dtype) for part in parts))


def _pick(part: Size, value: Number) -> Expr:
    return select(expr.before(part, 1), value.real, value.imag)


def _as_matrix(source: Size, target: Size, factor: Number) -> Expr:
    """What the part `source` of a number adds to the part `target` of its product with a factor."""
    return select(expr.before(source, 1), _pick(target, factor), _pick(target, Number(-factor.imag, factor.real)))


def _number(x: Array, before: Sequence[Size | Expr], after: Sequence[Size] = ()) -> Number:
    """An element of an array whose dimension after the indices `before` has the parts."""
    real = x.at((*before, 0, *after))
    return Number(real, real.like(0) if x.shape[len(before)] == 1 else x.at((*before, 1, *after)))


@functools.cache
def _factors(length: int) -> tuple[int, ...]:
    """The factors that take the least time. Those of the products alternate with the tiny ones, which may be 1."""
    choices = [
        (factor, tiny, *_factors(length // factor // tiny))
        for factor in range(2, min(length // 2, LARGEST_FACTOR) + 1)
        for tiny in range(1, LARGEST_TINY_FACTOR + 1)
        if length % (factor * tiny) == 0 and length > factor * tiny
    ]
    return min([(length,), *choices], key=lambda factors: (max(factors) > LARGEST_FACTOR, _cost(factors)))


def _cost(factors: Sequence[int]) -> float:
    """The time for each element, as the factor whose product would take as long at the full rate of multiply-adds.

    A product fills whole vectors, and with only one it waits for its loads. A rotation takes as long as its two loads
    for each term, and at least as long as a pass over the cache. Its lanes are the frequencies of the product before.
    """
    products = (max(11, factor + -factor % (LANES // 2)) for factor in factors[::2])
    rotations = (
        max(5, 2.2 * tiny) * (1 + -factor % LANES / factor) for factor, tiny in zip(factors[::2], factors[1::2])
    )
    return sum(products) + sum(rotations)


def _resized(op: Op, x: Array, length: Size) -> Array:
    """A signal that is cut, or filled up with zeros."""
    if x.shape[1] == length:
        return x
    dims = [] if poly.at_most(length, x.shape[1]) else [1]
    return op.map(with_item(x.shape, 1, length), lambda index: x.padded(index, dims))


def _in_stages(op: Op, x: Array, factors: Sequence[int], count: Size, sign: int, parts: int) -> Array:
    """Transform a signal whose length is the product of some factors.

    A stage's input is `[before, digits of the position..., after, digits of the frequency..., part, last]`, where
    `last` is the latest product's digit, or at first `after`. It sums over the position's first digit, and the parts.
    """
    (before, given, after, _), length = x.shape, math.prod(factors)
    digits = (poly.ceil_div(given, length // factors[0]), *factors[1:])  # the others would meet only zeros
    split = _resized(op, x, poly.product(digits)).reshape((before, *digits, after, x.shape[3]))
    state = op.map((*split.shape[:-2], x.shape[3], after), lambda i: split.at((*i[:-2], i[-1], i[-2])))
    for stage in range(0, len(factors) - 1, 2):
        state = _rotated(
            op, _multiplied(op, state, factors[stage], (2, factors[stage]), sign), factors[stage + 1 :], sign
        )
    state = _multiplied(op, state, factors[-1], (parts, poly.ceil_div(count, length // factors[-1])), sign)
    # The frequency's digits lie from the lowest to the highest, except that a tiny factor's is before its product's.
    places = [*(2 + (number ^ 1) for number in range(len(factors) - 1)), state.rank - 1]
    order = [0, 1, state.rank - 2, *places[::-1]]
    ordered = op.map(
        [state.shape[dim] for dim in order], lambda i: state.at([i[order.index(dim)] for dim in range(state.rank)])
    )
    planes = ordered.reshape((before, after, parts, poly.product(ordered.shape[3:])))
    return op.map((before, count, after, parts), lambda i: planes.at((i[0], i[2], i[3], i[1])))


def _multiplied(op: Op, state: Array, factor: int, columns: Shape, sign: int) -> Array:
    """Transform along the position's first digit. `columns` says how many parts and frequencies are wanted."""
    rows, depth = (state.shape[0], *state.shape[2:-2], state.shape[-1]), (state.shape[1], state.shape[-2])

    def entry(index: Shape) -> Expr:
        digit, source, target, frequency = index
        return _as_matrix(source, target, _root(word(digit * frequency), word(factor), sign, state.dtype))

    def term(i: Shape, k: Shape) -> Expr:
        return state.at((i[0], k[0], *i[1:-2], k[1], i[-2])) * matrix.at((*k, i[-1]))

    matrix = op.map((*depth, *columns), entry).reshape((*depth, poly.product(columns)))
    return op.reduce("sum", (*rows, matrix.shape[-1]), depth, state.dtype, term).reshape((*rows, *columns))


def _rotated(op: Op, state: Array, later: Sequence[int], sign: int) -> Array:
    """Multiply a product's results by their twiddle factors, and transform along the first of the `later` factors."""
    (tiny, *rest), factor = later, state.shape[-1]

    def entry(index: Shape) -> Expr:
        *digits, source, high, target, low = index
        turns = word(poly.linearize(digits, later) * (high * factor + low))
        return _as_matrix(source, target, _root(turns, word(math.prod(later) * factor), sign, state.dtype))

    def value(i: Shape) -> Expr:
        terms = [
            state.at((i[0], digit, *i[1:-3], part, i[-1])) * table.at((digit, *i[1 : 1 + len(rest)], part, *i[-3:]))
            for digit in range(tiny)
            for part in range(2)
        ]
        return sum(terms[1:], terms[0])

    table = op.map((*later, 2, tiny, 2, factor), entry)
    return op.map((state.shape[0], *state.shape[2:-2], tiny, 2, factor), value)


def _by_one_product(op: Op, x: Array, length: Size, count: Size, sign: int, parts: int) -> Array:
    """Transform a signal of an open length in quadratic time."""
    period, x = poly.maximum(length, 1), _resized(op, x, poly.minimum(x.shape[1], length))
    roots = op.map(
        (period, x.shape[3], parts), lambda i: _as_matrix(i[1], i[2], _root(word(i[0]), word(period), sign, x.dtype))
    )

    def entry(index: Shape) -> Expr:
        position, source, target, frequency = index
        return roots.at((as_index(apply("arith.remui", word(position * frequency), word(period))), source, target))

    matrix, rows = op.map((x.shape[1], x.shape[3], parts, count), entry), (x.shape[0], x.shape[2])
    planes = op.reduce(
        "sum",
        (*rows, parts, count),
        matrix.shape[:2],
        x.dtype,
        lambda i, k: x.at((i[0], k[0], i[1], k[1])) * matrix.at((*k, *i[2:])),
    )
    return op.map((rows[0], count, rows[1], parts), lambda i: planes.at((i[0], i[2], i[3], i[1])))


def _by_halves(op: Op, x: Array, sign: int, doublings: Expr) -> Array:
    """Transform the first `2 ** doublings` positions of a complex signal, by a loop of Stockham's passes."""
    (before, room, after, _), size = x.shape, apply("arith.shli", word(1), doublings)
    roots = op.map((room, 2), lambda i: _pick(i[1], _root(word(i[0]), size, sign, x.dtype)))

    def double(inner: Op, done: Expr, state: Array) -> list[Array]:
        span = apply("arith.shli", word(1), done)  # of the transforms that are finished

        def value(index: Shape) -> Expr:
            target = word(index[0]) & (size - 1)
            source = (apply("arith.shrui", target, word(1)) & -span) + (target & (span - 1))
            even, odd = (
                _number(state, [as_index(at)], index[2:])
                for at in (source, source + apply("arith.shrui", size, word(1)))
            )
            turns = apply("arith.shli", target & (2 * span - 1), doublings - 1 - done)
            return _pick(index[1], even + odd * _number(roots, [as_index(turns)]))

        return [inner.map(state.shape, value)]

    start = op.map((room, 2, before, after), lambda i: x.at((i[2], i[0], i[3], i[1])))
    (state,) = control.repeat(op, doublings, [start], double)
    return op.map(x.shape, lambda i: state.at((i[1], i[3], i[0], i[2])))


def _as_convolution(op: Op, x: Array, length: Size, count: Size, sign: int, parts: int) -> Array:
    """Bluestein's algorithm: since `2 j k = j**2 + k**2 - (k - j)**2`, a transform is a convolution with a chirp."""
    dtype, period = x.dtype, word(2 * poly.maximum(length, 1))
    transform: Callable[[Array, int], Array]
    if isinstance(length, int):
        sizes = (odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9))
        room: Size = min(sizes, key=lambda size: size * _cost(_factors(size)))
        size, factors = word(room), _factors(room)
        transform = lambda signal, sign: _in_stages(op, signal, factors, room, sign, 2)  # noqa: E731
    else:  # the least power of two that is long enough, which only the call can work out
        room, doublings = 4 * length, 64 - apply("math.ctlz", period - 2)
        size = apply("arith.shli", word(1), doublings)
        transform = lambda signal, sign: _by_halves(op, signal, sign, doublings)  # noqa: E731

    def chirp(position: Expr, sign: int) -> Number:
        return _root(position * position, period, sign, dtype)

    def tap(index: Shape) -> Expr:
        distance = apply("arith.minsi", word(index[1]), size - word(index[1]))
        return select(compare("lt", distance, word(length)), _pick(index[3], chirp(distance, -sign)), 0) / scalar(
            size, dtype
        )

    def times(signal: Array, factor: Array, length: Size, parts: int) -> Array:
        def value(i: Shape) -> Expr:
            return _pick(i[2], _number(signal, (i[0], i[3], i[1])) * _number(factor, (0, i[3], 0)))

        planes = op.map((signal.shape[0], signal.shape[2], parts, length), value)
        return op.map((signal.shape[0], length, signal.shape[2], parts), lambda i: planes.at((i[0], i[2], i[3], i[1])))

    chirps = op.map((1, length, 1, 2), lambda i: _pick(i[3], chirp(word(i[1]), sign)))
    weighted = times(x, chirps, poly.minimum(x.shape[1], length), 2)
    spectrum = transform(weighted if isinstance(room, int) else _resized(op, weighted, room), -1)
    response = transform(op.map((1, room, 1, 2), tap), -1)
    return times(transform(times(spectrum, response, room, 2), 1), chirps, count, parts)


def _mirrored(op: Op, x: Array, half: int, count: int, sign: int) -> Array:
    """Turn the spectrum of a real signal's pairs of neighbours into twice the signal's own, or back.

    Each frequency is mixed with the conjugate of its mirror image. `sign` is that of the transform.
    """

    def factor(index: Shape) -> Expr:
        root = _root(word(index[2]), word(2 * half), sign, x.dtype)
        turned = root * root.like(sign * 1j)
        return select(
            expr.before(index[0], 1), _pick(index[1], root.like(1) + turned), _pick(index[1], root.like(1) - turned)
        )

    def number(i: Shape, frequency: Size) -> Number:
        if sign > 0:  # the first frequency and the last are real, whatever is given
            given = _number(x, (i[0], frequency, i[2]))
            return Number(given.real, select(expr.before(0, i[1]), given.imag, 0))
        inside, first = (_number(x, (i[0], at, i[2])) for at in (poly.minimum(frequency, half - 1), 0))
        return choose(expr.before(frequency, half), inside, first)

    def value(i: Shape) -> Expr:
        own, mirror = number(i, i[1]), number(i, half - i[1])
        first, second = (_number(table, [side], i[1:2]) for side in range(2))
        return _pick(i[3], own * first + Number(mirror.real, -mirror.imag) * second)

    table = op.map((2, 2, count), factor)
    return op.map((x.shape[0], count, x.shape[2], 2), value)


def _of_real_signal(op: Op, x: Array, half: int, sign: int) -> Array:
    """The first half of a real signal's spectrum, by a transform of half its length."""
    (before, _, after, _), whole = x.shape, _resized(op, x, 2 * half)
    pairs = op.map((before, half, after, 2), lambda i: whole.at((i[0], 2 * i[1] + i[3], i[2], 0)))
    doubled = _mirrored(op, _transform(op, pairs, half, half, sign, 2), half, half + 1, sign)
    return op.map(doubled.shape, lambda index: doubled.at(index) * 0.5)


def _to_real_signal(op: Op, x: Array, half: int, sign: int) -> Array:
    """The real signal from the first half of its spectrum, by a transform of half its length."""
    pairs = _transform(op, _mirrored(op, _resized(op, x, half + 1), half, half, sign), half, half, sign, 2)
    signal = op.map((x.shape[0], half, 2, x.shape[2]), lambda i: pairs.at((*i[:2], i[3], i[2])))
    return signal.reshape((x.shape[0], 2 * half, x.shape[2], 1))


def _transform(op: Op, x: Array, length: Size, count: Size, sign: int, parts: int) -> Array:
    if isinstance(length, int):
        if max(factors := _factors(length)) > LARGEST_FACTOR:
            return _as_convolution(op, x, length, count, sign, parts)
        return _in_stages(op, x, factors, count, sign, parts)
    if poly.at_most(length, LONGEST_OPEN_PRODUCT):
        return _by_one_product(op, x, length, count, sign, parts)

    def short(inner: Op) -> list[Array]:
        # The sizes are capped, since memory is set aside for a branch even in a call that does not take it.
        capped_length, capped_count = (poly.minimum(size, LONGEST_OPEN_PRODUCT) for size in (length, count))
        return [_resized(inner, _by_one_product(inner, x, capped_length, capped_count, sign, parts), count)]

    is_short = op.map((), lambda _: expr.before(length, LONGEST_OPEN_PRODUCT + 1))
    return control.branch(op, is_short, short, lambda inner: [_as_convolution(inner, x, length, count, sign, parts)])[0]


# By which side is halved, whether the transform is the inverse, and the parts of its input.
_HALVED = {("result", False, 1): _of_real_signal, ("input", True, 2): _to_real_signal}


def transform(
    op: Op, pairs: Array, dim: int, length: Size, is_inverse: bool, half: str = "", scale: Expr | None = None
) -> Array:
    """Transform along one dimension of an array whose last dimension has one part or two.

    The input is cut or filled up to `length`, and the result is multiplied by an f64 `scale`. If `half` is "result",
    only the first half of the spectrum is computed. If it is "input", that half is given, and the result has one part.
    """
    op.require(expr.before(0, length))
    dtype, middle = dtypes.widened(pairs.dtype), length // 2 + 1
    count, parts = middle if half == "result" else length, 1 if half == "input" else 2
    x = pairs.reshape(
        [
            *map(poly.product, (pairs.shape[:dim], pairs.shape[dim : dim + 1], pairs.shape[dim + 1 : -1])),
            pairs.shape[-1],
        ]
    )

    sign, terms = 1 if is_inverse else -1, poly.minimum(x.shape[1], middle if half == "input" else length)
    x = op.map(with_item(x.shape, 1, terms), functools.partial(x.at, dtype=dtype))

    def with_conjugate(index: Shape) -> Expr:
        """A term of half a spectrum, which also stands for its conjugate in the other half."""
        return select(expr.before(0, index[1]) & expr.before(2 * index[1], length), x.at(index) * 2, x.at(index))

    kind: tuple[Any, ...] = half, is_inverse, x.shape[3]
    if isinstance(length, int) and length % 2 == 0 and length >= LEAST_HALVED and kind in _HALVED:
        result = _HALVED[kind](op, x, length // 2, sign)
    else:
        result = _transform(op, op.map(x.shape, with_conjugate) if half == "input" else x, length, count, sign, parts)
    if scale is not None:
        result = op.map(result.shape, lambda index: result.at(index) * scalar(scale, dtype))
    return op.giving(((*with_item(pairs.shape[:-1], dim, count), parts), pairs.dtype)).finish(result)


def transform_along(
    op: Op, pairs: Array, dims: Sequence[int], lengths: Sequence[Size], is_inverse: bool, half: str, scale: Expr | None
) -> Array:
    """Transform along several dimensions. Only along the last of them is a spectrum halved."""
    steps = [(dim, length, half if dim == dims[-1] else "") for dim, length in zip(dims, lengths)]
    ordered = steps if half == "input" else steps[::-1]
    for dim, length, own_half in ordered:
        pairs = transform(op, pairs, dim, length, is_inverse, own_half, scale if dim == ordered[-1][0] else None)
    return pairs
