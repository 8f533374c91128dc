"""Discrete Fourier transforms of any length, in time n log n.

A length is factored, and each factor is one stage of Cooley and Tukey's algorithm: a product with that factor's small
matrix, and a rotation of the results. Products run so much faster than anything else that a few stages with large
factors beat many with small ones. A length with a large prime factor, or one that is open, becomes a convolution of a
convenient length, by Bluestein's identity.

A signal is an array `[before, position, after, part]`, with one part if it is real and two if it is complex.
"""

import functools
import math
from collections.abc import Callable, Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.op import Array, Op, as_index, scalar, with_item
from stepwell.to_linalg.ops.complex_math import Number

STAGE_COST = 32  # of a stage's passes over memory, as the factor whose product would take as long
LARGEST_FACTOR = 256  # past this, a prime's own product takes longer than Bluestein's convolution
LONGEST_OPEN_PRODUCT = 512  # an open length up to this is one product, with a matrix that each call computes


def _word(value: Size | Expr) -> Expr:
    return scalar(value, "i64")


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
    """The factors whose stages take the least time. Even ones fill vectors better."""
    divisors = (factor for factor in range(2, min(math.isqrt(length), LARGEST_FACTOR) + 1) if length % factor == 0)
    choices = [(length,), *((factor, *_factors(length // factor)) for factor in divisors)]
    return min(choices, key=lambda factors: (max(factors) > LARGEST_FACTOR, _cost(factors)))


def _cost(factors: Sequence[int]) -> int:
    return sum(STAGE_COST + factor + -factor % 4 for factor in factors)


def _resized(op: Op, x: Array, length: Size) -> Array:
    """A signal that is cut, or filled up with zeros."""
    if x.shape[1] == length:
        return x
    dims = [] if poly.at_most(length, x.shape[1]) else [1]
    return op.map(with_item(x.shape, 1, length), lambda index: x.padded(index, dims))


def _in_stages(op: Op, x: Array, factors: Sequence[int], count: Size, sign: int, parts: int) -> Array:
    """Transform a signal whose length is the product of some factors.

    A stage's input is `[before, digits of the position..., after, digits of the frequency..., part, last]`, where
    `last` is the latest of the dimensions from `after` on. It sums over the position's first digit, and over the parts.
    """
    (before, given, after, _), dtype, length = x.shape, x.dtype, math.prod(factors)
    digits = (poly.ceil_div(given, length // factors[0]), *factors[1:])  # the others would meet only zeros
    split = _resized(op, x, poly.product(digits)).reshape((before, *digits, after, x.shape[3]))
    state = op.map((*split.shape[:-2], x.shape[3], after), lambda i: split.at((*i[:-2], i[-1], i[-2])))
    for stage, factor in enumerate(factors):
        later = factors[stage + 1 :]
        columns = (2, factor) if later else (parts, poly.ceil_div(count, length // factor))
        rows, depth = (before, *state.shape[2:-2], state.shape[-1]), (state.shape[1], state.shape[-2])
        matrix = op.map(
            (*depth, *columns), lambda i: _as_matrix(i[1], i[2], _root(_word(i[0] * i[3]), _word(factor), sign, dtype))
        ).reshape((*depth, poly.product(columns)))
        state = op.reduce(
            "sum",
            (*rows, matrix.shape[-1]),
            depth,
            dtype,
            lambda i, k: state.at((i[0], k[0], *i[1:-2], k[1], i[-2])) * matrix.at((*k, i[-1])),
        ).reshape((*rows, *columns))
        state = _rotated(op, state, later, sign) if later else state
    # The frequency's digits were found from the lowest to the highest.
    low, high = state.shape[2:-2], state.shape[-1]
    ordered = op.map((before, after, parts, high, *low[::-1]), lambda i: state.at((*i[:2], *i[:3:-1], i[2], i[3])))
    planes = ordered.reshape((before, after, parts, high * poly.product(low)))
    return op.map((before, count, after, parts), lambda i: planes.at((i[0], i[2], i[3], i[1])))


def _rotated(op: Op, state: Array, later: Sequence[int], sign: int) -> Array:
    """Multiply a stage's results by the twiddle factors, which depend on the digits that `later` stages sum over."""
    factor, period = state.shape[-1], _word(math.prod(later) * state.shape[-1])

    def entry(index: Shape) -> Expr:
        *digits, is_crossed, part, frequency = index
        root = _root(_word(poly.linearize(digits, later) * frequency), period, sign, state.dtype)
        return select(expr.before(is_crossed, 1), root.real, _pick(part, Number(-root.imag, root.imag)))

    def value(index: Shape) -> Expr:
        own, crossed = (table.at((*index[1 : 1 + len(later)], is_crossed, *index[-2:])) for is_crossed in range(2))
        return state.at(index) * own + state.at(with_item(index, state.rank - 2, 1 - index[-2])) * crossed

    table = op.map((*later, 2, 2, factor), entry)
    return op.map(state.shape, value)


def _by_one_product(op: Op, x: Array, length: Size, count: Size, sign: int, parts: int) -> Array:
    """Transform a signal of an open length in quadratic time."""
    period, x = poly.maximum(length, 1), _resized(op, x, poly.minimum(x.shape[1], length))
    roots = op.map(
        (period, x.shape[3], parts), lambda i: _as_matrix(i[1], i[2], _root(_word(i[0]), _word(period), sign, x.dtype))
    )

    def entry(index: Shape) -> Expr:
        position, source, target, frequency = index
        return roots.at((as_index(apply("arith.remui", _word(position * frequency), _word(period))), source, target))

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
    (before, room, after, _), size = x.shape, apply("arith.shli", _word(1), doublings)
    roots = op.map((room, 2), lambda i: _pick(i[1], _root(_word(i[0]), size, sign, x.dtype)))

    def double(inner: Op, done: Expr, state: Array) -> list[Array]:
        span = apply("arith.shli", _word(1), done)  # of the transforms that are finished

        def value(index: Shape) -> Expr:
            target = _word(index[0]) & (size - 1)
            source = (apply("arith.shrui", target, _word(1)) & -span) + (target & (span - 1))
            even, odd = (
                _number(state, [as_index(at)], index[2:])
                for at in (source, source + apply("arith.shrui", size, _word(1)))
            )
            turns = apply("arith.shli", target & (2 * span - 1), doublings - 1 - done)
            return _pick(index[1], even + odd * _number(roots, [as_index(turns)]))

        return [inner.map(state.shape, value)]

    start = op.map((room, 2, before, after), lambda i: x.at((i[2], i[0], i[3], i[1])))
    (state,) = control.repeat(op, doublings, [start], double)
    return op.map(x.shape, lambda i: state.at((i[1], i[3], i[0], i[2])))


def _as_convolution(op: Op, x: Array, length: Size, count: Size, sign: int, parts: int) -> Array:
    """Bluestein's algorithm: since `2 j k = j**2 + k**2 - (k - j)**2`, a transform is a convolution with a chirp."""
    dtype, period = x.dtype, _word(2 * poly.maximum(length, 1))
    transform: Callable[[Array, int], Array]
    if isinstance(length, int):
        sizes = (odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9))
        room: Size = min(sizes, key=lambda size: size * _cost(_factors(size)))
        size, factors = _word(room), _factors(room)
        transform = lambda signal, sign: _in_stages(op, signal, factors, room, sign, 2)  # noqa: E731
    else:  # the least power of two that is long enough, which only the call can work out
        room, doublings = 4 * length, 64 - apply("math.ctlz", period - 2)
        size = apply("arith.shli", _word(1), doublings)
        transform = lambda signal, sign: _by_halves(op, signal, sign, doublings)  # noqa: E731

    def chirp(position: Expr, sign: int) -> Number:
        return _root(position * position, period, sign, dtype)

    def tap(index: Shape) -> Expr:
        distance = apply("arith.minsi", _word(index[1]), size - _word(index[1]))
        return select(compare("lt", distance, _word(length)), _pick(index[3], chirp(distance, -sign)), 0) / scalar(
            size, dtype
        )

    def times(signal: Array, factor: Array, length: Size, parts: int) -> Array:
        def value(i: Shape) -> Expr:
            return _pick(i[2], _number(signal, (i[0], i[3], i[1])) * _number(factor, (0, i[3], 0)))

        planes = op.map((signal.shape[0], signal.shape[2], parts, length), value)
        return op.map((signal.shape[0], length, signal.shape[2], parts), lambda i: planes.at((i[0], i[2], i[3], i[1])))

    chirps = op.map((1, length, 1, 2), lambda i: _pick(i[3], chirp(_word(i[1]), sign)))
    weighted = times(x, chirps, poly.minimum(x.shape[1], length), 2)
    spectrum = transform(weighted if isinstance(room, int) else _resized(op, weighted, room), -1)
    response = transform(op.map((1, room, 1, 2), tap), -1)
    return times(transform(times(spectrum, response, room, 2), 1), chirps, count, parts)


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

    def term(index: Shape) -> Expr:
        value = x.at(index, dtype)
        has_conjugate = expr.before(0, index[1]) & expr.before(2 * index[1], length)
        return select(has_conjugate, value * 2, value) if half == "input" else value

    terms = op.map(with_item(x.shape, 1, poly.minimum(x.shape[1], middle if half == "input" else length)), term)
    result = _transform(op, terms, length, count, 1 if is_inverse else -1, parts)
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
