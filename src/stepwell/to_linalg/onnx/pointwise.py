"""Elementwise arithmetic, comparisons and logic."""

import functools
import math
import operator
from collections.abc import Callable

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import known
from stepwell.to_linalg.builder.op import Array, Operand, element
from stepwell.to_linalg.onnx.lowering import Node, broadcast, common_shape, lowers
from stepwell.to_linalg.onnx.small_types import expanded
from stepwell.to_linalg.ops import pointwise as aten


def together(op: Node, *operands: Array, dtype: str | None = None) -> tuple[Node, list[Array]]:
    """The node with the operands' common shape, and the operands broadcast. `dtype` is the first's by default."""
    shape = common_shape(op, *(x.shape for x in operands))
    return op.giving((shape, dtype or operands[0].dtype)), [broadcast(op, x, shape) for x in operands]


def pointwise(op: Node, function: Callable[..., Expr], *operands: Array, dtype: str | None = None) -> Array:
    """Apply a function to broadcast operands, with half-precision ones widened. `dtype` is the first's by default."""
    op, spread = together(op, *operands, dtype=dtype)
    return op.result(lambda index: function(*(element(x, index, dtypes.widened(x.dtype)) for x in spread)))


def same_type(op: Node, *operands: Array | None) -> None:
    if len(types := {dtypes.NAMES[x.dtype] for x in operands if x}) > 1:
        raise op.invalid(f"has inputs of different types: {', '.join(sorted(types))}")


def floats_only(op: Node, x: Array) -> None:
    if not is_float(x.dtype):
        raise op.unsupported(f"is not supported on {dtypes.NAMES[x.dtype]}")


def stretched(op: Node, x: Array, like: Array) -> Array:
    """Broadcast an operand to the shape of `like`, which it may not enlarge."""
    if x.rank > like.rank:
        raise op.invalid(f"cannot broadcast the shape {list(x.shape)} to {list(like.shape)}")
    for size, full in zip(x.shape[::-1], like.shape[::-1]):
        if isinstance(size, int) and isinstance(full, int) and size not in (1, full):
            raise op.invalid(f"cannot broadcast the shape {list(x.shape)} to {list(like.shape)}")
        op.require(expr.equal(size, full) | expr.equal(size, 1))
    return broadcast(op, x, like.shape)


def number(op: Node, x: Array) -> Operand:
    """The only element of an array: a number if it is known, or else an array of rank 0."""
    count = poly.product(x.shape)
    if isinstance(count, int) and count != 1:
        raise op.invalid(f"takes a scalar, not a tensor of shape {list(x.shape)}")
    op.require(expr.equal(count, 1))
    values = known(op, x)
    return values[0] if values and isinstance(values[0], int | float) else x.reshape(())


def register_on_floats(name: str, function: Callable[[Expr], Expr]) -> None:
    @lowers(name)
    def lower(op: Node, x: Array) -> Array:
        floats_only(op, x)
        return pointwise(op, function, x)


for _name in "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Sin Sinh Sqrt Tan Tanh".split():
    register_on_floats(_name, functools.partial(apply, f"math.{_name.lower()}"))
register_on_floats("Round", functools.partial(apply, "math.roundeven"))
register_on_floats("Reciprocal", lambda x: 1 / x)
lowers("Neg")(lambda op, x: pointwise(op, operator.neg, x))
lowers("Not", "BitwiseNot")(lambda op, x: pointwise(op, operator.invert, x))
lowers("Abs")(lambda op, x: aten.absolute(op.giving((x.shape, x.dtype)), x))


@lowers("Erf")
def erf(op: Node, x: Array) -> Array:
    wide = dtypes.widened(x.dtype) if is_float(x.dtype) else "f64"
    return op.map(x.shape, lambda index: dtypes.convert(apply("math.erf", x.at(index, wide)), wide, x.dtype), x.dtype)


@lowers("Sign")
def sign(op: Node, x: Array) -> Array:
    signs = aten.sign(op.giving((x.shape, x.dtype)), x)
    return pointwise(op, lambda value, value_sign: select(dtypes.is_nan(value), value, value_sign), x, signs)


def _binary(*names: str) -> Callable[[Callable[[Node, Array, Array], Array]], None]:
    """Register an operator that, before opset 7, lined its second input up with an axis of the first."""

    def register(function: Callable[[Node, Array, Array], Array]) -> None:
        @lowers(*names)
        def lower(op: Node, a: Array, b: Array, *, axis: int | None = None, broadcast: int = 0) -> Array:
            if broadcast and axis is not None:
                b = b.reshape(b.shape + (1,) * (a.rank - b.rank - op.axis(axis, a.rank)))
            return function(op, a, b)

    return register


def _arithmetic(function: Callable[[Expr, Expr], Expr], op: Node, a: Array, b: Array) -> Array:
    same_type(op, a, b)
    return pointwise(op, function, a, b)


def _comparison(relation: str, op: Node, a: Array, b: Array) -> Array:
    same_type(op, a, b)
    return pointwise(op, lambda x, y: compare(relation, x, y, dtypes.is_unsigned(a.dtype)), a, b, dtype="i1")


for _name in ("Add", "Sub", "Mul"):
    _binary(_name)(functools.partial(_arithmetic, getattr(operator, _name.lower())))
for _name in ("And", "Or", "Xor"):
    _binary(_name, f"Bitwise{_name}")(functools.partial(_arithmetic, getattr(operator, f"__{_name.lower()}__")))
for _name, _relation in zip("Equal Less LessOrEqual Greater GreaterOrEqual".split(), "eq lt le gt ge".split()):
    _binary(_name)(functools.partial(_comparison, _relation))


@_binary("Div")
def divide(op: Node, a: Array, b: Array) -> Array:
    same_type(op, a, b)
    op, (a, b) = together(op, a, b)
    return aten.divide(op, a, _divisor(op, b), None if is_float(a.dtype) else "trunc")


def _divisor(op: Node, x: Array) -> Operand:
    """A divisor as a number if it is a known integer, which needs no check for zero when the program runs."""
    return number(op, x) if poly.product(x.shape) == 1 and not is_float(x.dtype) else x


@lowers("Mod")
def modulo(op: Node, a: Array, b: Array, *, fmod: int = 0) -> Array:
    same_type(op, a, b)
    op, (a, b) = together(op, a, b)
    rest: Array = (aten.fmod if fmod else aten.remainder)(op, a, _divisor(op, b))
    if fmod or not is_float(a.dtype):
        return rest
    return pointwise(op, lambda value, divisor: apply("math.copysign", value, divisor), rest, b)


@_binary("Pow")
def power(op: Node, base: Array, exponent: Array) -> Array:
    op, (base, exponent) = together(op, base, exponent)
    if poly.product(exponent.shape) == 1 and (whole := number(op, exponent)) in (1, 2, 3):
        return aten.power(op, base, whole)
    if is_float(base.dtype):
        wide = "f64" if exponent.dtype == "f64" else op.compute
    else:
        wide = "f64" if is_float(exponent.dtype) else "i64"
    return op.finish(aten.power(op.giving((op.shape, wide)), base, exponent))


@lowers("BitShift")
def shift(op: Node, x: Array, amount: Array, *, direction: str) -> Array:
    if direction not in ("LEFT", "RIGHT"):
        raise op.invalid(f"has the direction {direction!r}")
    op, spread = together(op, x, amount)
    return aten.shift(direction == "LEFT")(op, *spread)


def _variadic(kind: str, op: Node, first: Array, *others: Array) -> Array:
    def function(*values: Expr) -> Expr:
        step = functools.partial(dtypes.combine, "sum" if kind == "mean" else kind, dtype=dtypes.widened(first.dtype))
        total = functools.reduce(step, values)
        return total / len(values) if kind == "mean" else total

    same_type(op, first, *others)
    return pointwise(op, function, first, *others)


for _name in ("Max", "Min", "Sum", "Mean"):
    lowers(_name)(functools.partial(_variadic, _name.lower()))


@lowers("Where")
def where(op: Node, condition: Array, a: Array, b: Array) -> Array:
    same_type(op, a, b)
    op, spread = together(op, condition, a, b, dtype=a.dtype)
    return aten.where(op, *spread)


_MOST_F32 = (2 - 2.0**-23) * 2.0**127


@lowers("Clip")
def clip(
    op: Node,
    x: Array,
    low: Array | None = None,
    high: Array | None = None,
    *,
    min: float = -_MOST_F32,
    max: float = _MOST_F32,
) -> Array:
    bounds = (min, max) if op.opset < 11 else (low and number(op, low), high and number(op, high))
    return aten.clamp(op.giving((x.shape, x.dtype)), x, *bounds)


lowers("IsNaN")(lambda op, x: pointwise(op, dtypes.is_nan, expanded(op, x), dtype="i1"))


@lowers("IsInf")
def is_infinite(op: Node, x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    def function(value: Expr) -> Expr:
        below, above = (compare("eq", value, limit) for limit in (-math.inf, math.inf))
        return (below & int(bool(detect_negative))) | (above & int(bool(detect_positive)))

    x = expanded(op, x)
    floats_only(op, x)
    return pointwise(op, function, x, dtype="i1")
