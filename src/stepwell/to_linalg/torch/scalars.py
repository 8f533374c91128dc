"""Arithmetic on sizes, and on the floats and booleans computed from them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, Index, apply, compare
from stepwell.to_linalg.builder.op import Op, Scalar, scalar
from stepwell.to_linalg.ops.lowering import lowers


def _on(convert: Callable[[Any], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *arguments: function(*map(convert, arguments))


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """Divide two sizes, rounding down. No divisor is negative, and 0 must not trap."""
    return apply("arith.floordivsi", a, apply("arith.maxsi", b, b.like(1)))


_function: Any
_with_data: Any
for _name, (_function, _with_data) in {
    "add.int": (operator.add, operator.add),
    "mul.int": (operator.mul, operator.mul),
    "floordiv.int": (operator.floordiv, _floor_divide),
    "remainder.int": (operator.mod, lambda a, b: a - _floor_divide(a, b) * b),
    "prim.min.int": (poly.minimum, functools.partial(apply, "arith.minsi")),
    "prim.max.int": (poly.maximum, functools.partial(apply, "arith.maxsi")),
}.items():
    lowers(_name)(_on(lambda size: size, _function))
    lowers(f"{_name}.with_data")(_on(lambda value: scalar(value, "i64"), _with_data))

for _name, _function in {
    "Float.Scalar": lambda value: value,
    "add.float": operator.add,
    "mul.float": operator.mul,
    "div.float": operator.truediv,
    "pow.float": lambda base, exponent: apply("math.powf", base, exponent),
    "prim.min.float": lambda a, b: apply("arith.minimumf", a, b),
    "prim.max.float": lambda a, b: apply("arith.maximumf", a, b),
    "prim.abs.float": abs,
}.items():
    lowers(_name)(_on(lambda value: scalar(value, "f64"), _function))

for _name, _function in {
    "__and__.bool": operator.and_,
    "__or__.bool": operator.or_,
    "__not__": operator.invert,
}.items():
    lowers(_name)(_on(lambda value: scalar(value, "i1"), _function))


def _relation(relation: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: compare(relation, a, b)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(f"{_name}.int")(_on(Index, _relation(_name)))
    lowers(f"{_name}.int.with_data")(_on(lambda value: scalar(value, "i64"), _relation(_name)))
    lowers(f"{_name}.float")(_on(lambda value: scalar(value, "f64"), _relation(_name)))


@lowers("prim.NumToTensor.Scalar")
def wrap_number(op: Op, value: Scalar) -> Scalar:
    """Keep a number that is given for a tensor as a number, so that it is converted once, to the type computed in."""
    return value


@lowers("_assert_scalar")
def assert_scalar(op: Op, condition: Scalar, message: str) -> None:
    error = "RuntimeError" if op.scope.is_nested or any(op.scope.measured.values()) else "InputError"
    op.check((), lambda _: scalar(condition, "i1"), error, message)


@lowers("Int.bool")
def bool_as_number(op: Op, value: Scalar) -> Scalar:
    """Keep a boolean as it is. The dialect has no boolean numbers, but ours promote differently from integers."""
    return value
