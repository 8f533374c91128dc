"""The operators of the `com.microsoft` domain that ONNX Runtime writes for a model quantized in operator form."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stepwell.ir.loops import poly
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, element
from stepwell.to_linalg.onnx.fused_layers import embedding_norm
from stepwell.to_linalg.onnx.lowering import STANDARD_OPSET, Node, lowers
from stepwell.to_linalg.onnx.pointwise import pointwise, stretched
from stepwell.to_linalg.onnx.products import transposed_product
from stepwell.to_linalg.onnx.quantization import (
    centered,
    dequantize,
    quantize,
    quantize_dynamically,
    requantized,
    spread,
)
from stepwell.to_linalg.onnx.recurrent import run_lstm
from stepwell.to_linalg.onnx.reshaping import transpose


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
    result = replace(op, opset=attributes.pop("opset", STANDARD_OPSET)).call(
        name, *([first] if first else []), *real, **attributes
    )
    zero = zero or op.map((), lambda _: element(0, (), inputs[0].dtype), inputs[0].dtype)
    return quantize(op, result, scale, zero)


def _in_layout(op: Node, x: Array, channels_last: int, lower: Callable[[Array], Array]) -> Array:
    """Apply a lowering that takes the channels second to an image that may have them last."""
    if not channels_last:
        return lower(x)
    result = lower(transpose(op, x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]))
    return transpose(op, result, perm=[0, *range(2, x.rank), 1])


@lowers("com.microsoft.QLinearConv")
def convolution(op: Node, x: Array, *others: Array, channels_last: int = 0, **geometry: Any) -> Array:
    return _in_layout(op, x, channels_last, lambda y: op.call("QLinearConv", y, *others, **geometry))


@lowers("com.microsoft.NhwcMaxPool")
def max_pool(op: Node, x: Array, **geometry: Any) -> Array:
    return _in_layout(op, x, 1, lambda y: replace(op, opset=STANDARD_OPSET).results_of("MaxPool", [y], geometry)[0])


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
        return _in_layout(
            op, x, channels_last, lambda y: _in_floats(op, name, [y, x_scale, x_zero], scale, zero, **attributes)
        )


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


@lowers("com.microsoft.QEmbedLayerNormalization")
def quantized_embedding_norm(
    op: Node, ids: Array, segments: Array | None, *inputs: Array, epsilon: float = 1e-12
) -> Any:
    """The inputs are five tables, a mask, the scale of each table, and the zero point of each."""
    if len(inputs) != 16:
        raise op.invalid(f"has {len(inputs) + 2} inputs, not 18")
    tables = (
        codes and op.checked(dequantize, codes, *rest) for codes, *rest in zip(inputs[:5], inputs[6:11], inputs[11:])
    )
    return op.checked(embedding_norm, ids, segments, *tables, inputs[5], epsilon=epsilon)


def _rounded_to_codes(op: Node, x: Array) -> Array:
    return dequantize(op, *quantize_dynamically(op, x))


@lowers("com.microsoft.DynamicQuantizeLSTM")
def dynamically_quantized_lstm(op: Node, x: Array, w: Array, r: Array, *inputs: Array, **attributes: Any) -> Any:
    """An LSTM that quantizes its whole input once, and its state in each step. Its weights are transposed."""
    if len(inputs) != 9 or not all(inputs[5::2]) or (w.rank, r.rank) != (3, 3):
        raise op.invalid("needs two weights of rank 3, each with a scale and a zero point")

    def real(codes: Array, scale: Array, zero: Array | None) -> Array:
        parts = (y and y.reshape((*y.shape[:1], 1, poly.product(y.shape[1:]))) for y in (scale, zero))
        return transpose(op, op.checked(dequantize, codes, *parts), perm=[0, 2, 1])

    weights = real(w, *inputs[5:7]), real(r, *inputs[7:])
    return run_lstm(
        op, (_rounded_to_codes(op, x), *weights, *inputs[:2]), inputs[2:4], inputs[4], attributes, _rounded_to_codes
    )
