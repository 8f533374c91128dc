"""`rng_bit_generator`: the counter-based generators of Salmon et al. (2011), with results in XLA's order."""

import math

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, apply, bit_width, compare, is_float, select
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.control import pick
from stepwell.to_linalg.builder.op import Array, scalar, with_item
from stepwell.to_linalg.stablehlo.lowering import Node, lowers


def _halves(value: Expr) -> list[Expr]:
    return [dtypes.convert(part, "i64", "i32") for part in (value, apply("arith.shrui", value, value.like(32)))]


def _wide(value: Expr) -> Expr:
    return dtypes.convert(value, "u32", "i64")


def _joined(low: Expr, high: Expr) -> Expr:
    return _wide(low) | apply("arith.shli", _wide(high), scalar(32, "i64"))


def _philox(key: list[Expr], words: list[Expr]) -> list[Expr]:
    for _ in range(10):
        (low, high), (other_low, other_high) = (
            _halves(_wide(words[0]) * 0xD2511F53),
            _halves(_wide(words[2]) * 0xCD9E8D57),
        )
        words = [other_high ^ words[1] ^ key[0], other_low, high ^ words[3] ^ key[1], low]
        key = [key[0] + 0x9E3779B9, key[1] + 0xBB67AE85]
    return words


def _threefry(key: list[Expr], words: list[Expr]) -> list[Expr]:
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = words[0] + key[0], words[1] + key[1]
    for number in range(1, 6):
        for turn in (13, 15, 26, 6) if number % 2 else (17, 29, 16, 24):
            a += b
            b = (apply("arith.shli", b, b.like(turn)) | apply("arith.shrui", b, b.like(32 - turn))) ^ a
        a, b = a + keys[number % 3], b + keys[(number + 1) % 3] + number
    return [a, b]


@lowers("rng_bit_generator", "dynamic_rng_bit_generator")
def rng_bit_generator(op: Node, state: Array, shape: Array | None = None, *, rng_algorithm: str) -> list[Array]:
    """Return the next state and the random bits. The state is a key and a counter, and Philox is the default."""
    dtype, wanted = op.results[1][1], op.result_shape(shape, 1)
    is_threefry, count = rng_algorithm == "THREE_FRY", poly.product(wanted)
    if state.dtype != "u64" or state.shape not in ((2,), (3,)) or is_float(dtype):
        raise op.unsupported("is supported only with a state of two or three ui64, and an integer result")
    is_wide = bit_width(dtypes.storage(dtype)) == 64
    if is_threefry and not is_wide:
        return _narrow_threefry(op, state, wanted, dtype)
    key, low, high = _halves(state.at([0])), state.at([1]), state.at([2 if state.shape == (3,) else 0])
    each = (1 if is_threefry else 2) * (1 if is_wide else 2)  # results from one value of the counter

    def counter(steps: poly.Size) -> list[Expr]:
        moved = low + scalar(steps, "i64")
        return [moved, high if is_threefry else select(compare("lt", moved, low, unsigned=True), high + 1, high)]

    def value(index: Shape) -> Expr:
        first, second = map(_halves, counter(index[0]))
        words = _threefry(key, first) if is_threefry else _philox(key, first + second)
        drawn = pick(index[1], list(map(_joined, words[::2], words[1::2])) if is_wide else words)
        return dtypes.convert(drawn, drawn.type, dtype)

    steps = poly.ceil_div(count, each)
    bits = op.map([steps, each], value, dtype).reshape([steps * each])
    after = op.map(state.shape, lambda index: pick(index[0], [state.at([0]), *counter(steps)]), "u64")
    return [after, op.map([count], bits.at, dtype).reshape(wanted)]


def _narrow_threefry(op: Node, state: Array, shape: Shape, dtype: str) -> list[Array]:
    """Threefry's results of under 64 bits.

    Each counter gives two neighbours along one dimension: the first that is even, or else the longest.
    """
    sizes = [size for size in shape or (1,) if isinstance(size, int)]
    if len(sizes) < len(shape):
        raise op.unsupported("is not supported with THREE_FRY and an open dimension")
    dim = next((dim for dim, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    halved = with_item(sizes, dim, -(-sizes[dim] // 2))

    def value(index: Shape) -> Expr:
        pair, side = poly.divide(index[dim], 2)
        counter = state.at([1]) + scalar(poly.linearize(with_item(index, dim, pair), halved), "i64")
        return dtypes.convert(pick(side, _threefry(_halves(state.at([0])), _halves(counter))), "i32", dtype)

    after = op.map(
        state.shape, lambda i: state.at(i) + pick(i[0], [scalar(n, "i64") for n in (0, math.prod(halved), 0)]), "u64"
    )
    return [after, op.map(sizes, value, dtype).reshape(shape)]
