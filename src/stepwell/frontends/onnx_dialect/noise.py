"""Normal noise, as a hash of each element's position and of the node's seed. Every call gets the same draws."""

import math
import struct
import zlib
from collections.abc import Sequence

from stepwell.frontends.builder import dtypes
from stepwell.frontends.builder.op import Array
from stepwell.frontends.onnx_dialect.arguments import word
from stepwell.frontends.onnx_dialect.lowering import Node, lowers
from stepwell.ir import poly
from stepwell.ir.expr import Expr, apply, is_float
from stepwell.ir.poly import Shape, Size


def _shifted(x: Expr, bits: int) -> Expr:
    return apply("arith.shrui", x, x.like(bits))


def _hash(counter: Expr) -> Expr:
    """64 bits in which each bit of the counter affects all, with the constants of SplitMix64."""
    x = counter * 0x9E3779B97F4A7C15
    x = (x ^ _shifted(x, 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ _shifted(x, 27)) * 0x94D049BB133111EB
    return x ^ _shifted(x, 31)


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
    name = op.element_type(dtype) if isinstance(dtype, int) else dtype
    if not is_float(name) or any(poly.at_most(size, -1) for size in shape):
        raise op.invalid("must give floats, and have no negative size")
    if op.scope.is_nested:
        raise op.unsupported("is random, inside a branch or a loop")
    key = zlib.crc32(f"{op.where} {len(op.function.nodes)}".encode() if seed is None else struct.pack("d", seed))

    def value(index: Shape) -> Expr:
        """The Box-Muller transform of two uniform numbers in (0, 1], with 24 bits each."""
        bits, wide = _hash(word(poly.linearize(index, shape)) + (key << 32)), dtypes.widened(name)
        length, angle = (
            (dtypes.convert(dtypes.convert(_shifted(bits, low) & (2**24 - 1), "i64", "i32"), "i32", wide) + 1) / 2**24
            for low in (0, 32)
        )
        radius = apply("math.sqrt", apply("math.log", length) * -2)
        return radius * apply("math.cos", angle * math.tau) * scale + mean

    return op.giving((shape, name)).result(value)


@lowers("RandomNormalLike")
def normal_like(
    op: Node, x: Array, *, dtype: int | None = None, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Array:
    return normal(op, shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)
