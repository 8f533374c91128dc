"""Elementwise operators."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.ir.loops.expr import Const, Expr, apply, bit_width, compare, const, is_float, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, Op, Operand, Scalar, dtype_of, element, scalar
from stepwell.to_linalg.ops.creation import filled
from stepwell.to_linalg.ops.lowering import lowers


def pointwise(op: Op, function: Callable[..., Expr], *operands: Operand, dtype: str | None = None) -> Array:
    """Apply a function to broadcast operands, each converted to the type that the result is computed in."""
    return op.result(lambda index: function(*(element(x, index, dtype or op.compute) for x in operands)))


def _register(names: str, function: Callable[..., Expr]) -> None:
    lowers(*names.split())(lambda op, *operands: pointwise(op, function, *operands))


def _overloads(name: str) -> list[str]:
    return [f"{name}.Tensor", f"{name}.Scalar"]


def _math(name: str) -> Callable[..., Expr]:
    return functools.partial(apply, f"math.{name}")


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(f"math.{name}", x) if is_float(x.type) else x


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + apply("math.exp", -x))


for _name in "acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2".split():
    _register(_name, _math(_name))
for _name in ("rsqrt", "sin", "sinh", "sqrt", "tan", "tanh"):
    _register(_name, _math(_name))
for _name, _mlir in {"ceil": "ceil", "floor": "floor", "round": "roundeven", "trunc": "trunc"}.items():
    _register(_name, _rounding(_mlir))
for _name in ("and", "or", "xor"):
    _register(
        f"bitwise_{_name}.Tensor bitwise_{_name}.Scalar bitwise_{_name}.Scalar_Tensor",
        getattr(operator, f"__{_name}__"),
    )
    _register(f"logical_{_name}", getattr(operator, f"__{_name}__"))
_register("bitwise_not logical_not", operator.invert)
_register("neg", operator.neg)
_register("_neg_view", operator.neg)  # the imaginary part of a conjugate
_register("prims.fma", lambda a, b, c: a * b + c)  # Dynamo makes it of an optimizer's in-place updates
_register("mul.Tensor mul.Scalar", operator.mul)
_register("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar", operator.truediv)
_register("reciprocal", lambda x: 1 / x)
_register("copysign.Tensor copysign.Scalar", _math("copysign"))
_register("sigmoid", sigmoid)
_register("silu", lambda x: x / (1 + apply("math.exp", -x)))
_register("leaky_relu", lambda x, slope: select(compare("gt", x, 0), x, x * slope))
_register("add.Tensor add.Scalar", lambda a, b, alpha: dtypes.add(a, b * alpha))
_register("sub.Tensor sub.Scalar", lambda a, b, alpha: a - b * alpha)
_register("rsub.Tensor rsub.Scalar", lambda a, b, alpha: b - a * alpha)


def common_dtype(*operands: Operand) -> str:
    """PyTorch's type promotion: a rank-0 tensor or a number counts only if it is of a higher category."""
    ranks: dict[int, str] = {}
    for operand in operands:
        dtype = dtype_of(operand)
        rank = 1 + (operand.rank > 0) if isinstance(operand, Array) else 0
        dtype = "f32" if rank == 0 and is_float(dtype) else dtype
        ranks[rank] = dtypes.promote(ranks.get(rank, dtype), dtype)
    return max((ranks[rank] for rank in sorted(ranks, reverse=True)), key=dtypes.category)


def _comparison(relation: str) -> Callable[..., Array]:
    def lower(op: Op, a: Operand, b: Operand) -> Array:
        dtype = common_dtype(a, b)

        def function(*values: Expr) -> Expr:
            x, y = (dtypes.convert(value, dtype, dtypes.widened(dtype)) for value in values)
            return compare(relation, x, y, dtypes.is_unsigned(dtype))

        return pointwise(op, function, a, b, dtype=dtype)

    return lower


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(*_overloads(_name))(_comparison(_name))


@lowers("isnan")
def isnan(op: Op, x: Array) -> Array:
    return pointwise(op, dtypes.is_nan, x, dtype=dtypes.widened(x.dtype))


@lowers("isinf")
def isinf(op: Op, x: Array) -> Array:
    return pointwise(op, lambda v: compare("eq", abs(v), math.inf), x, dtype="f64" if x.dtype == "f64" else "f32")


@lowers("signbit")
def signbit(op: Op, x: Array) -> Array:
    def function(value: Expr) -> Expr:
        return compare("lt", apply("arith.bitcast", value, type=f"i{bit_width(value.type)}"), 0)

    return pointwise(op, function, x, dtype="f64" if x.dtype == "f64" else "f32")


def hypotenuse(x: Expr, y: Expr) -> Expr:
    large, small = (dtypes.extremum(kind, abs(x), abs(y), x.type) for kind in ("max", "min"))
    ratio = select(compare("eq", large, 0), 0, small / large)  # scaled, so that no square overflows
    is_infinite = compare("eq", abs(x), math.inf) | compare("eq", abs(y), math.inf)
    return select(is_infinite, math.inf, large * apply("math.sqrt", 1 + ratio * ratio))


_register("hypot", hypotenuse)


@lowers("round.decimals")
def round_decimals(op: Op, x: Array, decimals: int) -> Array:
    def function(value: Expr) -> Expr:
        scale = 10.0 ** abs(decimals)
        return (
            apply("math.roundeven", value * scale) / scale
            if decimals >= 0
            else apply("math.roundeven", value / scale) * scale
        )

    return pointwise(op, function, x) if is_float(x.dtype) else x


@lowers("abs")
def absolute(op: Op, x: Array) -> Array:
    return x if dtypes.is_unsigned(x.dtype) else pointwise(op, abs, x)


@lowers("sign")
def sign(op: Op, x: Array) -> Array:
    def function(value: Expr) -> Expr:
        below = compare("lt", value, 0, dtypes.is_unsigned(x.dtype))
        return select(compare("gt", value, 0, dtypes.is_unsigned(x.dtype)), 1, select(below, -1, value.like(0)))

    return pointwise(op, function, x)


@lowers("maximum")
def maximum(op: Op, a: Operand, b: Operand) -> Array:
    return pointwise(op, lambda x, y: dtypes.extremum("max", x, y, op.compute), a, b)


@lowers("minimum")
def minimum(op: Op, a: Operand, b: Operand) -> Array:
    return pointwise(op, lambda x, y: dtypes.extremum("min", x, y, op.compute), a, b)


@lowers("clamp", "clamp.Tensor", "hardtanh", "clamp_min", "clamp_min.Tensor")
def clamp(op: Op, x: Array, low: Operand | None, high: Operand | None = None) -> Array:
    def bounded(value: Expr, bound: Expr, kind: str) -> Expr:
        if isinstance(bound, Const) and is_float(bound.type) and not math.isnan(bound.value):
            # This form keeps a NaN as well, and is one instruction on x86-64, where a maximum is three.
            return select(compare("lt" if kind == "max" else "gt", value, bound), bound, value)
        return dtypes.extremum(kind, value, bound, op.compute)

    def function(index: Sequence[Any]) -> Expr:
        value = element(x, index, op.compute)
        for bound, kind in ((low, "max"), (high, "min")):
            if bound is not None:
                value = bounded(value, element(bound, index, op.compute), kind)
        return value

    return op.result(function)


@lowers("clamp_max", "clamp_max.Tensor")
def clamp_max(op: Op, x: Array, high: Operand) -> Array:
    return clamp(op, x, None, high)


@lowers("relu")
def relu(op: Op, x: Array) -> Array:
    return clamp(op, x, 0)


@lowers("gelu")
def gelu(op: Op, x: Array, approximate: str) -> Array:
    def function(value: Expr) -> Expr:
        if approximate == "tanh":
            inner = math.sqrt(2 / math.pi) * (value + 0.044715 * (value * value * value))
            return value * 0.5 * (1 + apply("math.tanh", inner))
        return value * 0.5 * (1 + apply("math.erf", value * math.sqrt(0.5)))

    return pointwise(op, function, x)


@lowers("elu")
def elu(op: Op, x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return pointwise(
        op, lambda v: select(compare("gt", v, 0), v * scale, apply("math.expm1", v * input_scale) * (alpha * scale)), x
    )


@lowers("where.self")
def where(op: Op, condition: Array, a: Operand, b: Operand) -> Array:
    return op.result(lambda i: select(element(condition, i, "i1"), element(a, i, op.dtype), element(b, i, op.dtype)))


@lowers(*_overloads("masked_fill"))
def masked_fill(op: Op, x: Array, mask: Array, value: Operand) -> Array:
    return where(op, mask, value, x)


@lowers("_to_copy", "prims.convert_element_type")
def to_dtype(op: Op, x: Operand, *options: Any) -> Array:
    """Convert a tensor, or a number, which `vmap` hands over where it meets a batch of scalars."""
    return op.finish(x) if isinstance(x, Array) else filled(op, x)


@lowers("copy")
def copy(op: Op, destination: Array, source: Operand, non_blocking: bool) -> Array:
    return op.result(lambda index: element(source, index, op.dtype))


def _divide(op: Op, a: Operand, b: Operand, floor: bool, remainder: bool) -> Array:
    """The quotient, rounded toward zero or down, or the remainder that goes with it."""
    unsigned = dtypes.is_unsigned(op.dtype)

    def rounded(value: Expr) -> Expr:
        return dtypes.convert(dtypes.convert(value, op.compute, op.dtype), op.dtype, op.compute)

    def function(x: Expr, y: Expr) -> Expr:
        if is_float(x.type):
            rest = apply("arith.remf", x, y)
            quotient = (x - rest) / y if floor else apply("math.trunc", rounded(x / y))
        else:
            # The hardware traps on a zero, which is checked apart, and on the least integer divided by -1.
            negates = const(0, "i1") if unsigned else compare("eq", y, -1)
            safe = select(compare("eq", y, 0) | negates, 1, y)
            rest = apply("arith.remui" if unsigned else "arith.remsi", x, safe)
            quotient = select(negates, -x, apply("arith.divui" if unsigned else "arith.divsi", x, safe))
        if not floor or unsigned:
            return rest if remainder else quotient
        wraps = compare("ne", rest, 0) & (compare("lt", rest, 0) ^ compare("lt", y, 0))
        if remainder:
            return select(wraps, rest + y, rest)
        quotient = select(wraps, quotient - 1, quotient)
        if not is_float(x.type):
            return quotient
        whole = apply("math.floor", quotient)
        whole = select(compare("gt", quotient - whole, 0.5), whole + 1, whole)
        whole = select(compare("eq", quotient, 0), apply("math.copysign", x.like(0), x / y), whole)
        return select(compare("eq", y, 0), x / y, whole)

    if not is_float(op.dtype) and not (isinstance(b, int) and scalar(b, op.dtype) is not scalar(0, op.dtype)):
        op.check(
            op.shape, lambda index: compare("ne", element(b, index, op.dtype), 0), "RuntimeError", "ZeroDivisionError"
        )
    return pointwise(op, function, a, b)


@lowers("div.Tensor_mode", "div.Scalar_mode", "floor_divide", "floor_divide.Scalar")
def divide(op: Op, a: Operand, b: Operand, mode: str | None = "floor") -> Array:
    return (
        pointwise(op, operator.truediv, a, b) if mode is None else _divide(op, a, b, mode == "floor", remainder=False)
    )


@lowers(*_overloads("remainder"), "remainder.Scalar_Tensor")
def remainder(op: Op, a: Operand, b: Operand) -> Array:
    return _divide(op, a, b, floor=True, remainder=True)


@lowers(*_overloads("fmod"))
def fmod(op: Op, a: Operand, b: Operand) -> Array:
    return _divide(op, a, b, floor=False, remainder=True)


# The exponents for which PyTorch itself avoids `pow`, which rounds differently and treats -0 and -inf differently.
_POWERS: dict[Scalar, Callable[[Expr], Expr]] = {
    0: lambda x: x.like(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: _math("sqrt"),
    -0.5: _math("rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def whole_power(x: Expr, n: Expr, unsigned: bool) -> Expr:
    result, square = x.like(1), x
    bits = (
        n.value.bit_length() if isinstance(n, Const) and isinstance(n.value, int) and n.value > 0 else bit_width(n.type)
    )
    for bit in range(bits):
        result, square = select(compare("ne", n & (1 << bit), 0), result * square, result), square * square
    negative = compare("lt", n, 0, unsigned)
    return select(negative & compare("ne", abs(x), 1), 0, result)


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def power(op: Op, base: Operand, exponent: Operand) -> Array:
    if isinstance(exponent, int | float) and exponent in _POWERS and (is_float(op.dtype) or exponent >= 0):
        return pointwise(op, _POWERS[exponent], base)
    if is_float(op.dtype):
        return pointwise(op, _math("powf"), base, exponent)
    return pointwise(op, lambda x, n: whole_power(x, n, dtypes.is_unsigned(op.dtype)), base, exponent)


def shift(left: bool) -> Callable[..., Array]:
    def lower(op: Op, a: Operand, b: Operand) -> Array:
        def function(x: Expr, amount: Expr) -> Expr:
            fits = compare("lt", amount, bit_width(x.type), unsigned=True)
            if left or dtypes.is_unsigned(op.dtype):
                return select(fits, apply("arith.shli" if left else "arith.shrui", x, amount), 0)
            return apply("arith.shrsi", x, select(fits, amount, bit_width(x.type) - 1))

        return pointwise(op, function, a, b)

    return lower


for _name in ("left", "right"):
    _shifts = [f"bitwise_{_name}_shift.{overload}" for overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    lowers(*_shifts, *_overloads(f"__{_name[0]}shift__"))(shift(_name == "left"))
