"""Complex tensors, which exist only in the conversions: linalg sees their real and their imaginary parts.

Where one enters or leaves a function, a branch or a loop, it is its *pairs*: a real array with a last dimension of 2.
That is also how every framework lays it out in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, scalar


@dataclass(frozen=True)
class Complex:
    real: Array
    imag: Array
    source: Array | None = None  # the pairs that the parts were read from, if they were

    @staticmethod
    def of_pairs(op: Op, pairs: Array) -> Complex:
        real, imag = (op.map(pairs.shape[:-1], lambda index: pairs.at((*index, part))) for part in range(2))
        return Complex(real, imag, pairs)

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def dtype(self) -> str:
        return next(name for name, part in dtypes.COMPLEX.items() if part == self.real.dtype)


def as_pairs(op: Op, value: Any) -> Any:
    """The pairs of a complex tensor. Any other value is returned as it is."""
    if not isinstance(value, Complex):
        return value
    return value.source or op.map(
        (*value.shape, 2), lambda i: select(expr.before(i[-1], 1), value.real.at(i[:-1]), value.imag.at(i[:-1]))
    )


def from_pairs(op: Op, value: Any, dtype: str) -> Any:
    """The inverse of `as_pairs`, for a value whose dtype was `dtype`."""
    return Complex.of_pairs(op, value) if dtype in dtypes.COMPLEX else value


def pairs_type(shape: Sequence[Any], dtype: str) -> tuple[tuple[Size, ...], str]:
    """The shape and the dtype of what `as_pairs` gives."""
    return ((*shape, 2), dtypes.COMPLEX[dtype]) if dtype in dtypes.COMPLEX else (tuple(shape), dtype)


def part_of(op: Op, value: Any, part: int) -> Any:
    """The real part, for a `part` of 0, or the imaginary part of a tensor or a number, or of each in a list."""
    if isinstance(value, list):
        return [part_of(op, item, part) for item in value]
    if isinstance(value, Complex | complex):
        return value.imag if part else value.real
    if part and isinstance(value, Array):
        return op.map(value.shape, lambda _: scalar(0, value.dtype), value.dtype)
    return 0 if part else value


def of_parts(op: Op) -> Any:
    """The same operator, with the types of their parts for its complex results."""
    return op.giving(*((shape, dtypes.COMPLEX.get(dtype, dtype)) for shape, dtype in op.results))
