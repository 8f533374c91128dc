"""Networks that ONNX Runtime's quantizer has rewritten, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import stepwell

random = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (random.standard_normal(shape) * scale).astype(np.float32)


def network():
    """A convolutional network, and then a perceptron."""
    g = Graph()
    x = g.Conv(g.input("x", "float32", "n", 3, 9, 11), normal(6, 3, 3, 3, scale=0.3), normal(6), pads=[1] * 4)
    gate = g.Sigmoid(g.Conv(g.Relu(x), normal(6, 1, 3, 3, scale=0.3), pads=[1] * 4, group=6))
    x = g.Concat(g.Add(x, g.Mul(x, gate)), g.LeakyRelu(x, alpha=0.1), axis=1)
    x = g.AveragePool(g.MaxPool(x, kernel_shape=[2, 2]), kernel_shape=[3, 3], strides=[2, 2])
    x = g.Gemm(g.Flatten(g.GlobalAveragePool(x)), normal(17, 12, scale=0.2), normal(17), transB=1)
    model = g.model(g.Softmax(g.MatMul(g.Relu(x), normal(17, 5, scale=0.2))))
    graph = model.graph
    graph.output[0].CopyFrom(helper.make_tensor_value_info(graph.output[0].name, TensorProto.FLOAT, ["n", 5]))
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        node.attribute[0].t.name = node.output[0]
        graph.initializer.append(node.attribute[0].t)
        graph.node.remove(node)
    return model


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": normal(4, 3, 9, 11)} for _ in range(4)]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(form, activations, per_channel):
    options = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    return lambda source, path: quantization.quantize_static(source, path, Samples(), **options)


OPERATOR_FORM = """
    QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat
    QLinearAveragePool QLinearGlobalAveragePool QLinearSoftmax
"""
FORMS = {
    "qdq": (static(QuantFormat.QDQ, QuantType.QInt8, True), "QuantizeLinear DequantizeLinear"),
    "operators": (static(QuantFormat.QOperator, QuantType.QUInt8, True), OPERATOR_FORM),
    "dynamic": (
        lambda source, path: quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8),
        "DynamicQuantizeLinear ConvInteger MatMulInteger",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_network(form, tmp_path):
    (quantize, operators), source, path = FORMS[form], tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    onnx.save(network(), source)
    quantize(source, path)
    assert set(operators.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums saturate without VNNI
    session, program = onnxruntime.InferenceSession(path, options), stepwell.compile(path)
    for batch in (1, 7):
        x = normal(batch, 3, 9, 11)
        # One step of the probabilities, since a sum in another order may round the other way.
        np.testing.assert_allclose(program(x), session.run(None, {"x": x})[0], rtol=0, atol=1.001 / 255, strict=True)


def test_integer_products_are_exact():
    g = Graph()
    a, image = g.input("a", "uint8", "b", "n", 301), g.input("image", "uint8", "b", 4, 7, 5)
    matrix, filters = (random.integers(256, size=shape, dtype=np.uint8) for shape in ((301, 19), (6, 2, 3, 3)))
    product = g.MatMulInteger(a, matrix, np.uint8(3), random.integers(256, size=19, dtype=np.uint8))
    sums = g.ConvInteger(image, filters, np.uint8(200), np.uint8(7), pads=[1, 0, 1, 2], strides=[2, 1], group=2)
    shapes = {"a": (2, 5, 301), "image": (2, 4, 7, 5)}
    g.check([product, sums], [{name: random.integers(256, size=s, dtype=np.uint8) for name, s in shapes.items()}])
