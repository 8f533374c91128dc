"""Turn constants into arrays, and arrays back into sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, Tensor, is_float
from stepwell.ir.loops.poly import Shape
from stepwell.to_linalg.builder import control, dtypes
from stepwell.to_linalg.builder.evaluate import MOST_ITERATIONS
from stepwell.to_linalg.builder.op import Array, Op, Scalar, scalar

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


def items(op: Op, x: Array) -> list[Expr]:
    """The elements of a short array, each as an i64."""
    count = poly.product(x.shape)
    if not isinstance(count, int):
        raise op.unsupported("takes a list of sizes or axes whose length is open")
    if count > MOST_ITERATIONS:
        raise op.unsupported(f"takes a list of {count} sizes or axes, and the limit is {MOST_ITERATIONS}")
    return [x.reshape([count]).at([number], "i64") for number in range(count)]


def folded(op: Op, values: Sequence[Expr]) -> list[Any]:
    """Each value as a number or an expression of the symbols, or unchanged if it depends on data."""
    return [value if size is None else size for value, size in zip(values, op.scope.evaluator.scalars(values))]


def resolve(op: Op, values: Sequence[Expr], low: float = 0) -> Shape:
    """Values of type i64 as sizes. Those that depend on data become symbols, of at least `low`."""
    simplified = folded(op, values)
    unknown = list(dict.fromkeys(value for value in simplified if isinstance(value, Expr)))
    symbols = dict(zip(unknown, control.measure(op, unknown, low, math.inf)))
    return tuple(symbols.get(value, value) for value in simplified)


def sizes(op: Op, x: Array, low: float = 0) -> Shape:
    """The elements of an integer array as sizes. Those that depend on data become symbols, of at least `low`."""
    return resolve(op, items(op, x), low)


def expect(op: Op, condition: Expr, fault: str) -> None:
    """Refuse the model if a condition never holds, and otherwise fail each call in which it does not."""
    (outcome,) = folded(op, [condition])
    if outcome == 0:
        raise op.invalid(fault)
    if outcome != 1:
        op.check((), lambda _: condition, "InputError", f"an operator {fault}")
