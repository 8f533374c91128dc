"""Elementwise operations."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Const, Expr, apply, bit_width, compare, is_float, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.ops.pointwise import sigmoid
from stepwell.to_linalg.stablehlo.lowering import LOWERINGS, Node, lowers
from stepwell.to_linalg.stablehlo.views import broadcast_in_dim


def pointwise(op: Node, function: Callable[..., Expr], *operands: Array, widens: bool = True) -> Array:
    """Apply a function to operands of one shape, or of rank 0. It sees a narrow float as an f32 if it `widens`."""

    def value(index: poly.Shape) -> Expr:
        return function(*(op.read(x, index[: x.rank], dtypes.widened(x.dtype) if widens else None) for x in operands))

    return op.giving((op.common(*(x.shape for x in operands if x.rank)), op.dtype)).result(value)


def _register(name: str, function: Callable[..., Expr]) -> None:
    lowers(name)(lambda op, *operands: pointwise(op, function, *operands))


def _typed(name: str, function: Callable[..., Expr]) -> None:
    """Register an elementwise operation whose function takes the operands' dtype first."""
    lowers(name)(lambda op, *operands: pointwise(op, functools.partial(function, operands[0].dtype), *operands))


_MATH = {name: name for name in "acos acosh asin asinh atan atan2 atanh cbrt ceil cosh erf floor log rsqrt".split()}
_MATH |= {name: name for name in ("sinh", "sqrt", "tan", "tanh")}
_MATH |= {"cosine": "cos", "sine": "sin", "exponential": "exp", "exponential_minus_one": "expm1"}
_MATH |= {"log_plus_one": "log1p", "round_nearest_afz": "round", "round_nearest_even": "roundeven"}
_MATH |= {"count_leading_zeros": "ctlz", "popcnt": "ctpop"}
for _name, _mlir in _MATH.items():
    _register(_name, functools.partial(apply, f"math.{_mlir}"))
for _name in ("and", "or", "xor"):
    _register(_name, getattr(operator, f"__{_name}__"))
_register("not", operator.invert)
_register("add", dtypes.add)
_register("subtract", operator.sub)
_register("multiply", operator.mul)
_register("negate", operator.neg)
_register("abs", abs)
_register("logistic", sigmoid)
_register("is_finite", lambda x: compare("lt", abs(x), math.inf))
_register("real", lambda x: x)
_register("imag", lambda x: x.like(0))


def _extremum(kind: str, dtype: str, a: Expr, b: Expr) -> Expr:
    """The "max" or "min" of two values. A NaN wins, and -0 is less than +0."""
    if not is_float(dtype):
        return dtypes.extremum(kind, a, b, dtype)
    for bound, value in ((a, b), (b, a)):
        if isinstance(bound, Const) and not math.isnan(bound.value):
            # Cheaper on x86-64 than a maximum of any two numbers.
            wins_ties = bound.text == ("0.0" if kind == "max" else "-0.0")
            relation = ("l" if kind == "max" else "g") + ("e" if wins_ties else "t")
            return select(compare(relation, value, bound), bound, value)
    return apply(f"arith.{kind}imumf", a, b)


_typed("maximum", functools.partial(_extremum, "max"))
_typed("minimum", functools.partial(_extremum, "min"))
_typed("clamp", lambda dtype, low, x, high: _extremum("min", dtype, _extremum("max", dtype, x, low), high))


def divide(remainder: bool, dtype: str, x: Expr, y: Expr) -> Expr:
    """The quotient or the remainder. As in XLA, an integer over zero has every bit set, and is its own remainder."""
    if is_float(dtype):
        return apply("arith.remf", x, y) if remainder else x / y
    unsigned, by_zero = dtypes.is_unsigned(dtype), compare("eq", y, 0)
    negates = scalar(False, "i1") if unsigned else compare("eq", y, -1)  # the least integer would trap
    name = f"arith.{'rem' if remainder else 'div'}{'ui' if unsigned else 'si'}"
    result = apply(name, x, select(by_zero | negates, 1, y))
    return select(by_zero, x, result) if remainder else select(by_zero, -1, select(negates, -x, result))


_typed("divide", functools.partial(divide, False))
_typed("remainder", functools.partial(divide, True))


def _power(dtype: str, x: Expr, n: Expr) -> Expr:
    if is_float(dtype):
        return x * x if n is x.like(2) else apply("math.powf", x, n)
    result, square = x.like(1), x
    for bit in range(int(n.value).bit_length() if isinstance(n, Const) and n.value > 0 else bit_width(n.type)):
        result, square = select(compare("ne", n & (1 << bit), 0), result * square, result), square * square
    return select(compare("lt", n, 0, dtypes.is_unsigned(dtype)) & compare("ne", abs(x), 1), 0, result)


_typed("power", _power)


def sign(x: Expr) -> Expr:
    return select(compare("gt", x, 0), 1, select(compare("lt", x, 0), -1, x if is_float(x.type) else x.like(0)))


_register("sign", sign)


def _shift(name: str, x: Expr, amount: Expr) -> Expr:
    """Shift an integer. An amount that is negative or past the width shifts every bit out."""
    last = bit_width(x.type) - 1
    fits = compare("le", amount, last, unsigned=True)
    shifted = apply(f"arith.{name}", x, select(fits, amount, last))
    return shifted if name == "shrsi" else select(fits, shifted, 0)


for _name, _mlir in {"left": "shli", "right_logical": "shrui", "right_arithmetic": "shrsi"}.items():
    _register(f"shift_{_name}", functools.partial(_shift, _mlir))


def total_order(x: Expr) -> Expr:
    """A signed integer that orders floats from -NaN through -0 and +0 to +NaN."""
    bits = apply("arith.bitcast", x, type=f"i{bit_width(x.type)}")
    return select(compare("lt", bits, 0), bits ^ ((1 << (bit_width(x.type) - 1)) - 1), bits)


@lowers("compare")
def compare_(op: Node, a: Array, b: Array, *, comparison_direction: str, compare_type: str = "") -> Array:
    is_total = compare_type == "TOTALORDER" and is_float(a.dtype)

    def function(x: Expr, y: Expr) -> Expr:
        x, y = (total_order(x), total_order(y)) if is_total else (x, y)
        return compare(comparison_direction.lower(), x, y, dtypes.is_unsigned(a.dtype))

    return pointwise(op, function, a, b, widens=not is_total)


@lowers("select")
def select_(op: Node, flag: Array, a: Array, b: Array) -> Array:
    return pointwise(op, select, flag, a, b, widens=False)


@lowers("map")
def map_(op: Node, *operands: Array) -> Array:
    function = op.on_scalars(*(x.dtype for x in operands))
    return pointwise(op, lambda *values: function(*values)[0], *operands, widens=False)


def _broadcasting(name: str) -> Callable[..., Array]:
    """CHLO's form of a binary operation, in which the operand of lower rank lies along `broadcast_dimensions`."""

    def lower(
        op: Node,
        *operands: Array,
        broadcast_dimensions: Sequence[int] = (),
        comparison_direction: str = "",
        compare_type: str = "",
    ) -> Any:
        rank = max(x.rank for x in operands)
        places = [(x.rank < rank and broadcast_dimensions) or range(rank - x.rank, rank) for x in operands]
        columns = [[x.shape[at.index(dim)] for x, at in zip(operands, places) if dim in at] for dim in range(rank)]
        wide = [[size for size in sizes if size != 1] or [1] for sizes in columns]
        shape = [
            next((s for s in sizes if isinstance(s, int)), functools.reduce(poly.maximum, sizes)) for sizes in wide
        ]
        spread = [broadcast_in_dim(op, x, shape, broadcast_dimensions=at) for x, at in zip(operands, places)]
        if name == "compare":
            return compare_(op, *spread, comparison_direction=comparison_direction, compare_type=compare_type)
        return LOWERINGS[name](op, *spread)

    return lower


_BROADCASTING = "add and atan2 compare divide maximum minimum multiply or power remainder select subtract xor".split()
for _name in (*_BROADCASTING, "shift_left", "shift_right_logical", "shift_right_arithmetic"):
    lowers(f"broadcast_{_name}")(_broadcasting(_name))
