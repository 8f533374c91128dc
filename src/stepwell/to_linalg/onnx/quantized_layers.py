"""The operators of the `com.microsoft` domain that ONNX Runtime's quantizer writes in operator form."""

from dataclasses import replace
from typing import Any

from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, element
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.pointwise import pointwise, stretched
from stepwell.to_linalg.onnx.products import transposed_product
from stepwell.to_linalg.onnx.quantization import centered, dequantize, quantize, requantized, spread

_OPSET = 19  # of the standard operators that these stand for


def _in_floats(
    op: Node,
    name: str,
    inputs: list[Any],
    scale: Array,
    zero: Array | None,
    *,
    first: Array | None = None,
    **attributes: Any,
) -> Array:
    """Apply a standard operator to dequantized inputs, which are in threes: a tensor, its scale and its zero point."""
    if not inputs or len(inputs) % 3 or not all(inputs[::3] + inputs[1::3]):
        raise op.invalid("needs a scale and a zero point for each input")
    real = [dequantize(op, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    result = replace(op, opset=attributes.pop("opset", _OPSET)).call(
        name, *([first] if first else []), *real, **attributes
    )
    zero = zero or op.map((), lambda _: element(0, (), inputs[0].dtype), inputs[0].dtype)
    return quantize(op, result, scale, zero)


def _register_unary(name: str) -> None:
    @lowers(f"com.microsoft.QLinear{name}")
    def lower(
        op: Node,
        x: Array,
        x_scale: Array,
        x_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Array:
        if channels_last:
            x = op.call("Transpose", x, perm=[0, x.rank - 1, *range(1, x.rank - 1)])
        result = _in_floats(op, name, [x, x_scale, x_zero], scale, zero, **attributes)
        return op.call("Transpose", result, perm=[0, *range(2, x.rank), 1]) if channels_last else result


def _register_binary(name: str) -> None:
    @lowers(f"com.microsoft.QLinear{name}")
    def lower(
        op: Node,
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
    ) -> Array:
        return _in_floats(op, name, [a, a_scale, a_zero, b, b_scale, b_zero], scale, zero)


for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"):
    _register_unary(_name)
for _name in ("Add", "Mul"):
    _register_binary(_name)


@lowers("com.microsoft.QLinearConcat")
def concatenate(op: Node, scale: Array, zero: Array, *inputs: Array, axis: int) -> Array:
    return _in_floats(op, "Concat", list(inputs), scale, zero, axis=axis)


@lowers("com.microsoft.QLinearWhere")
def where(op: Node, condition: Array, *inputs: Array) -> Array:
    if len(inputs) != 8:
        raise op.invalid(f"has {len(inputs) + 1} inputs, not 9")
    return _in_floats(op, "Where", list(inputs[:6]), inputs[6], inputs[7], first=condition)


@lowers("com.microsoft.QGemm")
def gemm(
    op: Node,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    bias: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = transposed_product(
        op, centered(op, a, a_zero, 0), centered(op, b, b_zero, 0 if transB else 1), transA, transB
    )
    if bias:
        sums = pointwise(op, dtypes.add, sums, stretched(op, bias, sums))
    rows, columns = pointwise(op, lambda v: v * alpha, spread(op, a_scale, sums, 0)), spread(op, b_scale, sums, 1)
    if scale and zero:
        return requantized(op, sums, (rows, columns), scale, zero)
    if scale or zero:
        raise op.invalid("needs both a scale and a zero point for its output, or neither")
    return dequantize(op, sums, pointwise(op, lambda x, y: x * y, rows, columns), axis=1)
