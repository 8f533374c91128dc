"""Activation functions. Those that are not here are expanded to their standard bodies."""

from collections.abc import Callable

from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import floats_only, pointwise, register_on_floats, stretched
from stepwell.to_linalg.ops import pointwise as aten


def _activate(op: Node, x: Array, function: Callable[[Expr], Expr]) -> Array:
    floats_only(op, x)
    return pointwise(op, function, x)


def softplus(x: Expr) -> Expr:
    return select(compare("gt", x, 0), x, 0) + apply("math.log1p", apply("math.exp", -abs(x)))


def hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    line = x * alpha + beta
    return select(compare("lt", line, 0), 0, select(compare("gt", line, 1), 1, line))


def leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return select(compare("lt", x, 0), x * slope, x)


def elu(x: Expr, alpha: float) -> Expr:
    return select(compare("gt", x, 0), x, apply("math.expm1", x) * alpha)


register_on_floats("Sigmoid", aten.sigmoid)
register_on_floats("Softplus", softplus)
register_on_floats("Softsign", lambda x: x / (1 + abs(x)))
register_on_floats("Mish", lambda x: x * apply("math.tanh", softplus(x)))
register_on_floats("HardSwish", lambda x: x * hard_sigmoid(x, 1 / 6, 0.5))
lowers("Relu")(lambda op, x: aten.relu(op.giving((x.shape, x.dtype)), x))
lowers("LeakyRelu")(lambda op, x, *, alpha=0.01: _activate(op, x, lambda v: leaky_relu(v, alpha)))
lowers("Elu")(lambda op, x, *, alpha=1.0: _activate(op, x, lambda v: elu(v, alpha)))
lowers("Swish")(lambda op, x, *, alpha=1.0: _activate(op, x, lambda v: v / (1 + apply("math.exp", -(v * alpha)))))
lowers("HardSigmoid")(lambda op, x, *, alpha=0.2, beta=0.5: _activate(op, x, lambda v: hard_sigmoid(v, alpha, beta)))
lowers("ThresholdedRelu")(lambda op, x, *, alpha=1.0: _activate(op, x, lambda v: select(compare("gt", v, alpha), v, 0)))


@lowers("Celu")
def celu(op: Node, x: Array, *, alpha: float = 1.0) -> Array:
    return _activate(op, x, lambda v: select(compare("gt", v, 0), v, apply("math.expm1", v / alpha) * alpha))


@lowers("Selu")
def selu(op: Node, x: Array, *, alpha: float | None = None, gamma: float | None = None) -> Array:
    defaults = (1.6732, 1.0507) if op.opset < 6 else (1.67326319217681884765625, 1.05070102214813232421875)
    inner, outer = (default if given is None else given for given, default in zip((alpha, gamma), defaults))
    return _activate(op, x, lambda v: elu(v, inner) * outer)


@lowers("Gelu")
def gelu(op: Node, x: Array, *, approximate: str = "none") -> Array:
    floats_only(op, x)
    if approximate not in ("none", "tanh"):
        raise op.invalid(f"has the approximation {approximate!r}")
    return aten.gelu(op.giving((x.shape, x.dtype)), x, approximate)


@lowers("PRelu")
def prelu(op: Node, x: Array, slope: Array) -> Array:
    if op.opset < 7 and slope.rank == 1:  # one for each channel
        slope = slope.reshape(slope.shape + (1,) * (x.rank - 2))
    return x if dtypes.is_unsigned(x.dtype) else pointwise(op, leaky_relu, x, stretched(op, slope, x))


@lowers("Shrink")
def shrink(op: Node, x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    wide = dtypes.widened(x.dtype) if is_float(x.dtype) else "f64"

    def function(value: Expr) -> Expr:
        shrunk = select(
            compare("lt", value, -lambd), value + bias, select(compare("gt", value, lambd), value - bias, 0)
        )
        return dtypes.convert(shrunk, wide, x.dtype)

    return op.map(x.shape, lambda index: function(x.at(index, wide)), x.dtype)
