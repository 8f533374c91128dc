"""Constants into arrays, and arrays back into sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell.frontends.builder import control, dtypes
from stepwell.frontends.builder.op import Array, Op, Scalar, scalar
from stepwell.ir import poly
from stepwell.ir.expr import Tensor, is_float
from stepwell.ir.poly import Shape

MOST_INLINE = 8  # a constant this short is a chain of selects, and a longer one is a weight


def constant(op: Op, data: bytes | Any, shape: Sequence[int], dtype: str) -> Array:
    """An array from the bytes of its elements, or of the one element that they all equal."""
    type = dtypes.storage(dtype)
    numbers = np.frombuffer(data, "bool" if type == "i1" else dtypes.NAMES["i16" if type == "bf16" else type])
    bits = numbers.view(f"i{numbers.itemsize}")
    if type == "bf16":
        numbers = (bits.astype(np.int32) << 16).view(np.float32)
    if len(bits) and bits[0] == bits[-1] and (bits == bits[0]).all():
        return op.map(shape, lambda _: scalar(numbers[0].item(), type), dtype)
    if len(bits) <= MOST_INLINE:
        return Array(vector(op, numbers.tolist(), type).tensor, tuple(shape), dtype)
    tensor = Tensor(type, tuple(shape))
    op.scope.evaluator.tables[tensor], op.scope.constants[tensor] = numbers, bits
    return Array(tensor, tuple(shape), dtype)


def vector(op: Op, items: Sequence[Scalar], dtype: str = "i64") -> Array:
    """A short array of numbers or sizes."""
    values = [scalar(item, dtype) for item in items] or [scalar(0, dtype)]
    return op.map([len(items)], lambda index: control.pick(index[0], values), dtype)


def known(op: Op, x: Array) -> list[Any] | None:
    """An array's elements as numbers or expressions of the symbols, or None if they are not known until it runs."""
    values = op.scope.evaluator.values(x.tensor)
    if values is None or is_float(x.dtype) or not dtypes.is_unsigned(x.dtype):
        return values
    return [value & int(dtypes.limits(x.dtype)[1]) if isinstance(value, int) else value for value in values]


def sizes(op: Op, x: Array, low: float = 0) -> Shape:
    """The elements of an integer array as sizes. Those that depend on data become symbols, of at least `low`."""
    if (values := known(op, x)) is not None:
        return tuple(values)
    count = poly.product(x.shape)
    if not isinstance(count, int):
        raise op.unsupported("takes a list of sizes whose length is open")
    flat = x.reshape([count])
    return control.measure(op, [flat.at([number], "i64") for number in range(count)], low, math.inf)
