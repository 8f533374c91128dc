"""The integers that an operator takes: axes, counts and bounds, from attributes or from inputs.

They are i64 expressions, so one formula serves whether they are constants, follow from open sizes, or come with a call.
"""

import functools
import operator
from collections.abc import Iterable, Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, select
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder.constants import expect, folded, items
from stepwell.to_linalg.builder.op import Array, Op, Scalar, scalar, word

MOST_STEP = 2**50  # longer than any dimension, and short enough not to overflow


def least(a: Expr, b: Scalar) -> Expr:
    return apply("arith.minsi", a, word(b))


def most(a: Expr, b: Scalar) -> Expr:
    return apply("arith.maxsi", a, word(b))


def every(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, expr.const(1, "i1"))


def product(values: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.mul, values, word(1))


def listed(op: Op, given: Array | Sequence[int] | None, name: str, count: int | None = None) -> list[Expr]:
    """The integers of a list that is an attribute in old opsets, and an input in new ones."""
    if given is None:
        raise op.invalid(f"has no {name}")
    numbers = items(op, given) if isinstance(given, Array) else [word(item) for item in given]
    if count not in (None, len(numbers)):
        raise op.invalid(f"has {len(numbers)} values for {name}, not {count}")
    return numbers


def single(op: Op, x: Array, name: str, dtype: str | None = None) -> Expr:
    """The one element of an array, which is a constant if it can be."""
    expect(op, expr.equal(poly.product(x.shape), 1), f"takes one value for {name}")
    value = x.reshape(()).at((), dtype)
    return scalar(folded(op, [value])[0], value.type)


def wrapped(position: Expr, size: Size) -> Expr:
    """A position counted from the start, given one that counts from the end if it is negative."""
    return position + word(size) * most(-most(position, -1), 0)


def checked_axes(op: Op, axes: Sequence[Expr], rank: int) -> list[Expr]:
    """Check that some axes are distinct and in range, and return them counted from the start."""
    counted = [word(axis) for axis in folded(op, [wrapped(axis, rank) for axis in axes])]
    inside = every(compare("ge", axis, 0) & compare("lt", axis, rank) for axis in counted)
    expect(op, inside, f"has an axis that is out of range for rank {rank}")
    expect(op, every(compare("ne", a, b) for n, a in enumerate(counted) for b in counted[:n]), "has an axis twice")
    return counted


def _is(axis: Expr, dim: int) -> Expr:
    return expr.const(axis.value == dim, "i1") if isinstance(axis, expr.Const) else compare("eq", axis, dim)


def by_axis(axes: Sequence[Expr], values: Sequence[Scalar], defaults: Sequence[Scalar]) -> list[Expr]:
    """For each dimension, the value that is given for it, or else its default."""
    chosen = [word(default) for default in defaults]
    for axis, value in zip(axes, values):
        chosen = [select(_is(axis, dim), word(value), other) for dim, other in enumerate(chosen)]
    return chosen


def step_count(span: Expr, step: Expr) -> Expr:
    """How many steps of either sign begin before they have covered a span."""
    length = most(abs(most(least(step, MOST_STEP), -MOST_STEP)), 1)
    return apply("arith.divui", most(select(compare("lt", step, 0), -span, span), 0) + length - 1, length)


def as_index(value: Expr) -> Expr:
    return apply("arith.index_cast", value, type="index")
