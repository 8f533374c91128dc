"""PyTorch's symbolic numbers, as trees of the torch dialect's scalar operations.

A whole number that those cannot give exactly, such as `int(0.7 * n)` or `2**n`, is a leaf of its tree. The function
takes it as one more symbol, which `computed_sizes.py` works out before the call.
"""

import contextlib
import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.symbol import SymT, symbol_is_type


@dataclass(frozen=True)
class Call:
    name: str
    type: str
    args: tuple[Any, ...]  # calls, Python numbers, sympy symbols and computed sizes


_INTEGER = {
    "Add": "aten.add.int",
    "Mul": "aten.mul.int",
    "Min": "prim.min.int",
    "Max": "prim.max.int",
    "FloorDiv": "aten.floordiv.int",
    "CleanDiv": "aten.floordiv.int",
    "Mod": "aten.remainder.int",
    "PythonMod": "aten.remainder.int",
}
_FLOAT = {
    "Add": "aten.add.float",
    "Mul": "aten.mul.float",
    "IntTrueDiv": "aten.div.float",
    "FloatTrueDiv": "aten.div.float",
    "FloatPow": "aten.pow.float",
    "Pow": "aten.pow.float",
    "Min": "prim.min.float",
    "Max": "prim.max.float",
}
_BOOLEAN = {"And": "aten.__and__.bool", "Or": "aten.__or__.bool"}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
# A ratio of small integers is rounded to the same whole number in floating point as in exact arithmetic.
_SMALL = 1 << 12


def fits_64_bits(number: Any) -> bool:
    return bool(-(2**63) <= number < 2**63)


def is_translatable(value: Any) -> bool:
    try:
        translate(value)
    except NotImplementedError:
        return False
    return True


def translate(value: Any) -> Any:
    """The tree for a `SymInt`, `SymFloat` or `SymBool`."""
    return translate_expression(simplified(value.node.expr), value.node.pytype, value.node.shape_env)


@functools.lru_cache(maxsize=4096)
def simplified(expr: Any) -> Any:
    """Write the padding up to a multiple, `(k - n % k) % k`, so that a padded size is visibly that multiple.

    The chunks that it is then cut into have a fixed size again, where tracing leaves an expression for it.
    """

    def is_remainder(part: Any) -> bool:
        return type(part).__name__ in ("Mod", "PythonMod") and bool(part.args[1].is_Integer and part.args[1] > 0)

    def rewritten(part: Any) -> Any:
        dividend, divisor = part.args
        inner = divisor - dividend
        size = inner.args[0] if is_remainder(inner) and inner.args[1] == divisor else -dividend
        return divisor * FloorDiv(size + divisor - 1, divisor) - size if size.is_nonnegative else part

    return expr.replace(is_remainder, rewritten)


def _may_be_negative(expr: Any, shape_env: Any) -> bool:
    """The bounds of a sum are loose where its terms share a factor, as in `b * n - b * (n % 8)`."""
    return bool(shape_env.bound_sympy(expr).lower < 0 and shape_env.bound_sympy(sympy.factor(expr)).lower < 0)


def translate_expression(expr: Any, kind: type, shape_env: Any) -> Any:
    for part in sympy.preorder_traversal(expr):
        # Compiled sizes have 64 bits, and are divided only by what is not negative.
        divides = type(part).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod")
        if (divides and _may_be_negative(part.args[1], shape_env)) or (
            part.is_Mul and abs(part.as_coeff_Mul()[0]) > 2**40
        ):
            raise NotImplementedError
    return {int: integer, float: _floating, bool: _boolean}[kind](expr)


def _chain(name: str, type: str, args: list[Any]) -> Any:
    return functools.reduce(lambda a, b: Call(name, type, (a, b)), args)


def integer(expr: Any) -> Any:
    kind = type(expr).__name__
    if expr.is_Integer:
        if not fits_64_bits(expr):
            raise NotImplementedError
        return int(expr)
    if expr.is_Symbol and expr.is_integer:
        return expr
    if kind == "Abs":
        return integer(Max(expr.args[0], -expr.args[0]))
    if kind in _INTEGER:
        return _chain(_INTEGER[kind], "int", [integer(arg) for arg in expr.args])
    if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
        return _chain("aten.mul.int", "int", [integer(expr.args[0])] * int(expr.args[1]))
    if kind == "Piecewise" and expr.args[-1].cond is sympy.true:
        total = expr.args[-1].expr
        for piece in reversed(expr.args[:-1]):
            total += _indicator(piece.cond) * (piece.expr - total)
        return integer(total)
    if kind in ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling"):
        with contextlib.suppress(NotImplementedError):
            top, bottom = _ratio(expr.args[0])
            if kind in ("CeilToInt", "ceiling"):
                top += bottom - 1
            if bottom.is_positive and (kind != "TruncToInt" or top.is_nonnegative):
                return Call("aten.floordiv.int", "int", (integer(top), integer(bottom)))
    is_known_before_the_call = all(symbol_is_type(symbol, SymT.SIZE) for symbol in expr.free_symbols)
    if (expr.is_integer or kind.startswith("BitwiseFn")) and is_known_before_the_call:
        return expr
    raise NotImplementedError


def _indicator(condition: Any) -> Any:
    """An integer expression that is 1 where a condition on integers holds, and 0 elsewhere."""
    if isinstance(condition, sympy.And | sympy.Or):
        return (Min if isinstance(condition, sympy.And) else Max)(*map(_indicator, condition.args))
    if not condition.is_Relational:
        raise NotImplementedError
    less, greater = (Min(Max(sign * (condition.rhs - condition.lhs), 0), 1) for sign in (1, -1))
    return {"<": less, ">": greater, ">=": 1 - less, "<=": 1 - greater, "!=": less + greater, "==": 1 - less - greater}[
        condition.rel_op
    ]


def _ratio(expr: Any) -> tuple[Any, Any]:
    """A floating-point expression as an exact quotient of two integer ones."""
    kind = type(expr).__name__
    if expr.is_Number and math.isfinite(expr) and (exact := Fraction(float(expr))).denominator <= _SMALL:
        return sympy.Integer(exact.numerator), sympy.Integer(exact.denominator)
    if kind == "ToFloat" or expr.is_integer:
        return expr.args[0] if kind == "ToFloat" else expr, sympy.Integer(1)
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        (a, b), (c, d) = map(_ratio, expr.args)
        if all(part.is_Integer and int(part).bit_count() == 1 for part in (b, d)):
            return a * d, b * c
    if kind == "Mul":
        tops, bottoms = zip(*map(_ratio, expr.args))
        if all(part.is_Integer and int(part).bit_count() == 1 for part in bottoms):
            return sympy.Mul(*tops), sympy.Mul(*bottoms)
    raise NotImplementedError


def _floating(expr: Any) -> Any:
    kind = type(expr).__name__
    if expr.is_Number:
        return float(expr)
    if expr.is_Symbol and not expr.is_integer:
        return expr
    if kind == "ToFloat" or expr.is_integer:
        return Call("aten.Float.Scalar", "float", (integer(expr.args[0] if kind == "ToFloat" else expr),))
    if kind == "OpaqueUnaryFn_sqrt":
        return Call("aten.pow.float", "float", (_floating(expr.args[0]), 0.5))
    if kind == "Abs":
        return Call("prim.abs.float", "float", (_floating(expr.args[0]),))
    if kind in _FLOAT:
        return _chain(_FLOAT[kind], "float", [_floating(arg) for arg in expr.args])
    raise NotImplementedError


def _boolean(expr: Any) -> Any:
    kind = type(expr).__name__
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    if expr.is_Relational:
        # The bound on a count from data can be a multiple of the largest size. Every size compares with it as 0 does.
        if expr.lhs.is_integer and expr.rhs.is_Integer and not fits_64_bits(expr.rhs):
            return bool(expr.func(0, expr.rhs))
        type_name, side = ("int", integer) if expr.lhs.is_integer and expr.rhs.is_integer else ("float", _floating)
        return Call(f"aten.{_RELATIONS[expr.rel_op]}.{type_name}", "bool", (side(expr.lhs), side(expr.rhs)))
    if kind in _BOOLEAN:
        return _chain(_BOOLEAN[kind], "bool", [_boolean(arg) for arg in expr.args])
    if kind == "Not":
        return Call("aten.__not__", "bool", (_boolean(expr.args[0]),))
    raise NotImplementedError


def bounds(value_range: Any) -> tuple[float, float]:
    low, high = (
        int(bound) if isinstance(bound, sympy.Integer) else None for bound in (value_range.lower, value_range.upper)
    )
    return -math.inf if low is None else low, math.inf if high is None else high
