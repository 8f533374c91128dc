"""The random operators. Each element's draw is a hash of its position and of a number that is the node's own.

That number comes from the node's seed, and is then the same in every call. Without a seed it comes from the key that
the runtime draws for each call. In a loop it also depends on the iteration.
"""

import struct
import zlib
from collections.abc import Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import expect
from stepwell.to_linalg.builder.op import Array, scalar, word
from stepwell.to_linalg.onnx.arguments import single
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import floats_only, number
from stepwell.to_linalg.ops.random_bits import (
    PRECISION,
    Draws,
    draws_from,
    fraction,
    scrambled,
    standard_normal,
    start_from_key,
)
from stepwell.to_linalg.ops.reductions import best_with_position


def _draws(op: Node, shape: Sequence[Size], seed: float | None) -> Draws:
    """The random bits of a node, for a tensor of some shape."""
    start = start_from_key(op, op.number) if seed is None else word(zlib.crc32(struct.pack("d", seed)) << 32)
    for iteration in op.iterations:
        start = scrambled(start + iteration.at(()) + 1)
    return draws_from(op, start, shape)


def _giving_floats(op: Node, shape: Sequence[Size], dtype: int | str) -> Node:
    name = op.element_type(dtype) if isinstance(dtype, int) else dtype
    if not is_float(name) or any(poly.at_most(size, -1) for size in shape):
        raise op.invalid("must give floats, and have no negative size")
    return op.giving((shape, name))


@lowers("RandomNormal")
def normal(
    op: Node,
    *,
    shape: Sequence[Size],
    dtype: int | str = 1,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Array:
    op = _giving_floats(op, shape, dtype)
    draws = _draws(op, shape, seed)
    return op.result(lambda index: standard_normal(draws(index), op.compute) * scale + mean)


@lowers("RandomNormalLike")
def normal_like(
    op: Node, x: Array, *, dtype: int | None = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Array:
    return normal(op, shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@lowers("RandomUniform")
def uniform(
    op: Node, *, shape: Sequence[Size], dtype: int | str = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Array:
    op = _giving_floats(op, shape, dtype)
    draws = _draws(op, shape, seed)
    return op.result(lambda index: fraction(draws(index), PRECISION[op.dtype], op.compute) * (high - low) + low)


@lowers("RandomUniformLike")
def uniform_like(
    op: Node, x: Array, *, dtype: int | None = None, low: float = 0, high: float = 1, seed: float | None = None
) -> Array:
    return uniform(op, shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


def _happens(bits: Expr, probability: Expr) -> Expr:
    """A boolean that is true with some probability."""
    return compare("lt", fraction(bits, PRECISION[probability.type], probability.type), probability)


@lowers("Bernoulli")
def bernoulli(op: Node, x: Array, *, dtype: int | None = None, seed: float | None = None) -> Array:
    floats_only(op, x)
    name, wide, draws = op.element_type(dtype) if dtype else x.dtype, dtypes.widened(x.dtype), _draws(op, x.shape, seed)
    return op.map(x.shape, lambda index: dtypes.convert(_happens(draws(index), x.at(index, wide)), "i1", name), name)


@lowers("Multinomial")
def multinomial(op: Node, x: Array, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Array:
    """Takes the class whose logarithm of a probability is the largest once Gumbel noise has been added to each."""
    floats_only(op, x)
    if x.rank != 2 or sample_size < 0 or op.element_type(dtype) not in ("i32", "i64"):
        raise op.invalid("must take a matrix and a sample size that is not negative, and give int32 or int64")
    (batch, classes), wide = x.shape, dtypes.widened(x.dtype)
    expect(op, expr.before(0, classes), "has no classes to draw from")
    draws = _draws(op, (batch, sample_size, classes), seed)

    def candidate(index: Shape, position: Shape) -> tuple[Expr, Size]:
        inside = fraction(draws((*index, *position)), 23, wide) + 2.0**-24  # neither 0 nor 1
        return x.at((index[0], *position), wide) - apply("math.log", -apply("math.log", inside)), position[0]

    _, chosen = best_with_position(op, "max", (batch, sample_size), (classes,), wide, candidate)
    return op.giving((chosen.shape, op.element_type(dtype))).finish(chosen)


@lowers("Dropout")
def dropout(
    op: Node,
    x: Array,
    rate: Array | None = None,
    training: Array | None = None,
    *,
    ratio: float = 0.5,
    is_test: int = 0,
    seed: int | None = None,
) -> tuple[Array, Array]:
    is_training = number(op, training) if training else op.opset < 7 and not is_test
    if is_training == 0 or (number(op, rate) if rate else ratio) == 0:
        mask = "i1" if op.opset >= 10 else x.dtype
        return x, op.map(x.shape, lambda _: scalar(1, mask), mask)
    if not training:
        raise op.unsupported("lacks `is_test`, and runtimes disagree on whether it is then random")
    if seed is not None:
        raise op.unsupported(
            "may be in training mode, and with its seed the random mask would be the same in each call"
        )
    op, draws = op.giving((x.shape, x.dtype)), _draws(op, x.shape, None)
    share = single(op, rate, "its ratio", op.compute) if rate else scalar(ratio, op.compute)
    share = select(single(op, training, "its training mode"), share, 0)
    expect(op, compare("ge", share, 0) & compare("lt", share, 1), "has a ratio outside [0, 1)")
    kept = op.map(x.shape, lambda index: ~_happens(draws(index), share))
    return op.result(lambda index: x.at(index, op.compute) * select(kept.at(index), 1 / (1 - share), 0)), kept
