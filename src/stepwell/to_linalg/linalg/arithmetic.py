"""The arith and math dialects, on scalars and on tensors. Nothing that is emitted can trap or be poison."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, apply, bit_width, compare, select
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder import constants, dtypes
from stepwell.to_linalg.builder.dense import elements
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.builder.resources import resource_bytes
from stepwell.to_linalg.linalg.lowering import FALSE, TRUE, Item, Node, as_size, lowers
from stepwell.to_linalg.ops.pointwise import whole_power

_PLAIN = (
    "addf subf mulf divf remf negf maximumf minimumf maxnumf minnumf cmpf "
    "addi subi muli andi ori xori maxsi minsi maxui minui cmpi"
)
_MATH = (
    "absf absi acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh ctlz ctpop cttz erf erfc exp exp2 "
    "expm1 floor fma log log10 log1p log2 powf round roundeven rsqrt sin sinh sqrt tan tanh trunc"
)
# Within these a polynomial of real sizes cannot overflow, so what is proved of it holds of its value.
_LARGEST_FACTOR, _HIGHEST_DEGREE = 2**31, 4


def _elementwise(*names: str) -> Callable[[Callable[..., Expr]], Callable[..., Expr]]:
    """Register a lowering that is written for scalars, so that it also applies to each element of tensors."""

    def register(function: Callable[..., Expr]) -> Callable[..., Expr]:
        def lower(node: Node, *operands: Item) -> Item:
            shapes = [x.shape for x in operands if isinstance(x, Array)]
            if not shapes:
                value = function(node, *operands)
                return node.folded(value) if all(isinstance(x, Const) for x in operands) else value
            shape = [functools.reduce(node.same, sizes) for sizes in zip(*shapes)]
            inner, index = node.over(shape), poly.counters(len(shape))
            value = function(inner, *(inner.read(x, index) if isinstance(x, Array) else x for x in operands))
            return node.map(shape, lambda _: value)

        lowers(*names)(lower)
        return function

    return register


def _result_type(node: Node) -> str:
    return node.type_of(node.source.results[0])


def _widened(x: Expr) -> Expr:
    return dtypes.convert(x, x.type, dtypes.widened(x.type))


@lowers("arith.constant")
def constant(node: Node) -> Item:
    value, dtype = node.attribute("value"), _result_type(node)
    if not isinstance(value.type, ir.RankedTensorType):
        return expr.const(value.value, dtype)
    shape = value.type.shape
    if isinstance(value, ir.DenseElementsAttr) and value.is_splat:
        return node.splat(shape, expr.const(value.get_splat_value().value, dtype))
    data = elements(value) if isinstance(value, ir.DenseElementsAttr) else resource_bytes(node, value)
    return constants.constant(node, data, shape, dtype)


@lowers("ub.poison")
def poison(node: Node) -> Item:
    type, zero = node.source.results[0].type, expr.const(0, _result_type(node))
    if isinstance(type, ir.RankedTensorType) and not type.has_static_shape:
        raise node.unsupported("has an open dimension")
    return node.splat(type.shape, zero) if isinstance(type, ir.RankedTensorType) else zero


_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "maxsi": poly.maximum,
    "minsi": poly.minimum,
}
_ON_POSITIVE_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "maxui": poly.maximum,
    "minui": poly.minimum,
    **dict.fromkeys(("divsi", "divui"), operator.floordiv),
    **dict.fromkeys(("remsi", "remui"), operator.mod),
    **dict.fromkeys(("ceildivsi", "ceildivui"), poly.ceil_div),
}


def _on_sizes(node: Node, *operands: Expr) -> Expr | None:
    """The result of an operation on two sizes, if it is a size too, or a condition on sizes."""
    a, b, name = as_size(operands[0]), as_size(operands[-1]), node.source.name.partition(".")[2]
    if a is None or b is None or not (_is_modest(a) and _is_modest(b)):
        return None
    positive = poly.at_most(0, a) and poly.at_most(0, b)
    if name == "cmpi":
        less, more, equal = expr.before(a, b), expr.before(b, a), expr.equal(a, b)
        if not isinstance(equal, Const):
            node.facts.equalities[equal] = a, b
        signed = [less, expr.before(a, b + 1), more, expr.before(b, a + 1)]
        return dict(enumerate([equal, less | more, *signed * (1 + positive)])).get(node.attribute("predicate").value)
    function = operator.floordiv if name == "floordivsi" else _ON_SIZES.get(name)
    function = function or (_ON_POSITIVE_SIZES.get(name) if positive else None)
    if function is None or (name[:3] in ("div", "rem", "cei", "flo") and not poly.at_most(1, b)):
        return None
    return scalar(function(a, b), "i64")


def _is_modest(size: Size) -> bool:
    return all(abs(f) <= _LARGEST_FACTOR and len(m) <= _HIGHEST_DEGREE for m, f in poly.terms(size).items())


@_elementwise(*(f"arith.{name}" for name in _PLAIN.split()), *(f"math.{name}" for name in _MATH.split()))
def _plain(node: Node, *operands: Expr) -> Expr:
    """Lower an operation to itself, without the flags that allow poison or fast math."""
    name, dtype = node.source.name, _result_type(node)
    if size := _on_sizes(node, *operands):
        return size
    if name in ("arith.addi", "arith.subi") and operands[1] is operands[1].like(0):
        return operands[0]
    if name in ("arith.cmpi", "arith.cmpf"):
        predicate = (("predicate", str(node.attribute("predicate"))),)
        return apply(name, *map(_widened, operands), type="i1", attributes=predicate)
    return dtypes.convert(apply(name, *map(_widened, operands)), dtypes.widened(dtype), dtype)


@_elementwise("arith.select")
def _select(node: Node, condition: Expr, chosen: Expr, other: Expr) -> Expr:
    return select(condition, chosen, other)


@_elementwise(
    *(f"arith.{name}" for name in "divsi divui remsi remui floordivsi ceildivsi ceildivui".split()),
)
def _divide(node: Node, a: Expr, b: Expr) -> Expr:
    name, b = node.source.name, node.folded(b)
    if size := _on_sizes(node, a, b):
        return size
    if isinstance(b, Const) and b.value > 0:
        return apply(name, a, b)
    node.ensure(compare("ne", b, 0), "RuntimeError", "an integer is divided by zero")
    overflows = compare("eq", b, -1) if name.endswith("si") else FALSE  # if `a` is the least integer
    quotient = apply(name, a, select(compare("eq", b, 0) | overflows, 1, b))
    return select(overflows, -quotient, quotient)


@_elementwise("arith.shli", "arith.shrsi", "arith.shrui")
def _shift(node: Node, x: Expr, amount: Expr) -> Expr:
    return apply(node.source.name, x, node.folded(amount & (bit_width(x.type) - 1)))


@_elementwise(*(f"arith.{name}" for name in "extf truncf extsi trunci sitofp fptosi index_cast".split()))
def _signed_cast(node: Node, x: Expr) -> Expr:
    dtype = _result_type(node)
    if x.type == "i1" and dtype != "i1":
        return select(x, expr.const(-1, dtype), 0)
    if dtype == "i1" and not expr.is_float(x.type):
        return compare("ne", x & 1, 0)
    return dtypes.convert(x, x.type, dtype)


@_elementwise("arith.extui", "arith.uitofp", "arith.fptoui", "arith.index_castui")
def _unsigned_cast(node: Node, x: Expr) -> Expr:
    source, target = (f"u{t[1:]}" if t[0] == "i" and t != "i1" else t for t in (x.type, _result_type(node)))
    return _signed_cast(node, x) if target == "i1" else dtypes.convert(x, source, target)


@_elementwise("arith.bitcast", "tensor.bitcast")
def _bitcast(node: Node, x: Expr) -> Expr:
    return x if x.type == _result_type(node) else apply("arith.bitcast", x, type=_result_type(node))


@lowers("builtin.unrealized_conversion_cast")
def reinterpret(node: Node, *operands: Item) -> Any:
    """Lower the cast with which upstream goes between unsigned and signless integers."""
    given, wanted = ([node.type_of(v) for v in values] for values in (node.source.operands, node.source.results))
    ranks = {getattr(v.type, "rank", None) for v in (*node.source.operands, *node.source.results)}
    if given != wanted or len(ranks) != 1:
        raise node.unsupported("changes more than the sign of a type")
    return operands


@_elementwise("math.ipowi", "math.fpowi")
def _power(node: Node, base: Expr, exponent: Expr) -> Expr:
    if not expr.is_float(base.type):
        return whole_power(base, exponent, unsigned=False)
    wide = _widened(base)
    if isinstance(exponent, Const) and 0 <= exponent.value <= 3:
        return dtypes.convert(math.prod([wide] * int(exponent.value), start=wide.like(1)), wide.type, base.type)
    size = apply("math.powf", abs(wide), dtypes.convert(exponent, exponent.type, wide.type))
    power = select(compare("eq", exponent & 1, 0), size, apply("math.copysign", size, wide))
    return dtypes.convert(power, wide.type, base.type)


@_elementwise("math.isnan", "math.isinf", "math.isfinite")
def _classify(node: Node, x: Expr) -> Expr:
    if node.source.name == "math.isnan":
        return dtypes.is_nan(_widened(x))
    return compare("eq" if node.source.name == "math.isinf" else "lt", abs(_widened(x)), math.inf)


@lowers("cf.assert")
def assertion(node: Node, condition: Expr) -> list[Item]:
    condition, message = node.folded(condition), node.attribute("msg").value
    if condition is TRUE:
        return []
    if node.loops is None and not expr.loads([condition]):
        if condition in node.facts.equalities:
            node.same(*node.facts.equalities[condition])
        node.scope.requirements.setdefault(condition, f"{node.where}: {message}")
    else:
        node.ensure(condition, "RuntimeError", message)
    return []
