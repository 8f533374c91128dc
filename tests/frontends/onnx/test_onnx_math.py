"""Elementwise operators, products, reductions, norms and transforms."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graph import Graph, assert_matches

import stepwell

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape).astype(np.float32)


def test_elementwise_with_open_broadcasting():
    g = Graph()
    x, y = g.input("x", "float32", "n", 7), g.input("y", "float32", "m", 1)
    names = "Sigmoid Softplus Softsign Mish HardSwish HardSigmoid Elu Selu Celu Gelu LeakyRelu Shrink Sign Round"
    outputs = [getattr(g, name)(x) for name in names.split()]
    outputs += [getattr(g, name)(x, y) for name in "Div Min Mean LessOrEqual".split()]
    outputs += [g.Where(g.Greater(x, y), x, y), g.Mod(x, y, fmod=1), g.Pow(x, np.float32(3)), g.Pow(g.Abs(x), y)]
    outputs += [g.Clip(x, np.float32(-0.5)), g.Clip(x, "", g.ReduceMax(y, keepdims=0)), g.PRelu(x, normal(7))]
    g.check(outputs, [{"x": normal(n, 7) * 3, "y": normal(m, 1)} for n, m in ((5, 5), (5, 1), (1, 3), (1, 1))])


def test_integers():
    g = Graph()
    a, b, u = g.input("a", "int32", 9), g.input("b", "int32", 9), g.input("u", "uint8", 9)
    outputs = [g.Div(a, b), g.Mod(a, b), g.Mod(a, b, fmod=1), g.Pow(b, np.int64(4)), g.Max(a, b), g.Abs(a)]
    outputs += [g.Div(u, np.uint8(200)), g.Less(u, np.uint8(200)), g.ReduceMax(u), g.Cast(u, to=TensorProto.INT8)]
    outputs += [g.ReduceMean(a), g.ReduceL1(a), g.MatMul(a, b), g.ArgMax(g.Abs(b), select_last_index=1)]
    call = {"a": np.arange(-9, 18, 3, "int32"), "b": np.int32([2, -2, 4] * 3), "u": np.arange(9, dtype="uint8") * 31}
    g.check(outputs, [call])


def test_integer_division_never_traps():
    g = Graph()
    a, b = g.input("a", "int32", 1), g.input("b", "int32", 1)
    program, least = g.compile(g.Div(a, b), g.Mod(a, b)), np.int32([-(2**31)])
    assert [x.item() for x in program(least, np.int32([-1]))] == [-(2**31), 0]
    with pytest.raises(stepwell.StepwellError, match="ZeroDivision"):
        program(least, np.int32([0]))


def test_old_attribute_forms():
    g, x = Graph(opset=6), normal(2, 3, 4)
    name, row = g.input("x", "float32", 2, 3, 4), normal(3)
    outputs = [g.Add(name, row, broadcast=1, axis=1), g.Clip(name, max=0.5), g.Softmax(name), g.PRelu(name, row)]
    outputs += [g.ReduceSum(name, axes=[0, 2], keepdims=0), g.Dropout(name, is_test=1)]
    column, powers = row[:, None], np.exp(x)
    expected = [x + column, x.clip(max=0.5), powers / powers.sum((1, 2), keepdims=True), np.where(x < 0, x * column, x)]
    for actual, wanted in zip(g.compile(*outputs)(x), [*expected, x.sum((0, 2)), x], strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, strict=True)


def test_products():
    g = Graph()
    x, y = g.input("x", "float32", "b", "n", 5), g.input("y", "float32", 2, "c", 5, 3)
    rows = g.Flatten(x, axis=2)
    outputs = [g.MatMul(x, normal(5, 17)), g.MatMul(x, y), g.MatMul(x, normal(5)), g.MatMul(normal(5), y)]
    outputs += [g.Gemm(rows, normal(3, 5), normal(3), transB=1, alpha=0.5, beta=2.0), g.Gemm(rows, rows, transA=1)]
    outputs += [g.Einsum(x, x, normal(5, 2), equation="...ik,...jk,kl->...lji"), g.Einsum(normal(3, 3), equation="ii")]
    g.check(outputs, [{"x": normal(b, n, 5), "y": normal(2, c, 5, 3)} for b, n, c in ((3, 7, 3), (3, 1, 1), (1, 2, 4))])


@pytest.mark.parametrize("keepdims", [0, 1])
def test_axes_come_with_the_call(keepdims):
    g = Graph()
    x, axes = g.input("x", "float32", "n", 3, 1, 5), g.input("axes", "int64", 2)
    outputs = [getattr(g, f"Reduce{name}")(x, axes, keepdims=keepdims) for name in ("Mean", "Max", "LogSumExp")]
    calls = [{"x": normal(n, 3, 1, 5), "axes": axes} for n, axes in ((2, [0, 1]), (7, [-1, 1]), (1, [3, 2]))]
    program = g.check(outputs, calls, levels=[2 * keepdims])
    for wrong in ([0, 4], [1, -3]):
        with pytest.raises(stepwell.InputError, match="axis"):
            program(normal(2, 3, 1, 5), np.int64(wrong))


def test_result_is_made_before_its_shape_is_known():
    g = Graph()
    result = g.Reshape(g.Neg(g.input("x", "float32", "n", 600)), g.input("shape", "int64", 2))
    g.check([result], [{"x": normal(n, 600), "shape": [200, 3 * n]} for n in (1, 5)])


def test_norms():
    g = Graph(opset=23)
    x, channels = g.input("x", "float32", "n", 6, "w"), [normal(6) for _ in range(3)]
    outputs = [g.BatchNormalization(x, *channels, abs(normal(6))), g.InstanceNormalization(x, *channels[:2])]
    outputs += [g.Softmax(x, axis=1), g.LogSoftmax(x), g.Hardmax(x, axis=0), g.LpNormalization(x, axis=1)]
    outputs += [g.GroupNormalization(x, *channels[:2], num_groups=2)]
    last = g.Transpose(x, perm=[0, 2, 1])
    outputs += [*g.LayerNormalization(last, *channels[:2], results=3), g.RMSNormalization(last, channels[0])]
    g.check(outputs, [{"x": normal(n, 6, w)} for n, w in ((3, 17), (1, 4))], levels=[2])


def test_attention_with_open_lengths_and_outputs_left_out():
    g = Graph(opset=23)
    query, key = g.input("query", "float32", "b", 4, "n", 8), g.input("key", "float32", "b", 2, "n", 8)
    outputs = g.Attention(query, key, key, is_causal=1, results=4)
    model = g.model(outputs[0], outputs[3])
    model.graph.node[-1].output[1] = model.graph.node[-1].output[2] = ""
    calls = [{"query": normal(b, 4, n, 8), "key": normal(b, 2, n, 8)} for b, n in ((2, 5), (1, 1))]
    assert_matches(stepwell.compile(model), model.SerializeToString(), calls)


@pytest.mark.parametrize("length", [12, 2049])
def test_fourier_transforms(length):
    g, signal = Graph(), normal(2, length - 3, 1)
    spectrum = g.DFT(g.input("x", "float32", "n", length - 3, 1), length, onesided=1)
    forward, back = g.compile(spectrum, g.DFT(spectrum, length, onesided=1, inverse=1))(signal)
    np.testing.assert_allclose(forward.view(np.complex64), np.fft.rfft(signal, length, axis=1), atol=1e-4)
    np.testing.assert_allclose(back, np.pad(signal, [(0, 0), (0, 3), (0, 0)]), atol=1e-5)


def test_log_softmax_that_is_spelled_out_keeps_a_small_logarithm():
    g, x = Graph(), np.array([[0, -18], [-18, 0], [1, 2]], np.float32)
    given = g.input("x", "float32", 3, 2)
    shifted = g.Sub(given, g.ReduceMax(given, np.array([1])))
    along_rows, along_columns = (g.Sub(shifted, g.Log(g.ReduceSum(g.Exp(shifted), np.array([n])))) for n in (1, 0))
    results, wide = g.compile(along_rows, along_columns)(x), (x - x.max(1, keepdims=True)).astype(np.float64)
    np.testing.assert_allclose(results[0], wide - np.log(np.exp(wide).sum(1, keepdims=True)), rtol=1e-5)
    np.testing.assert_allclose(results[1], wide - np.log(np.exp(wide).sum(0, keepdims=True)), rtol=1e-5)


def test_determinants():
    g, x = Graph(), normal(3, 5, 5)
    x[1, :, 2], x[2, 0, 0] = 0, 0
    program = g.compile(g.Det(g.input("x", "float32", "b", "n", "n")))
    for order in (5, 1, 0):
        np.testing.assert_allclose(program(x[:, :order, :order]), np.linalg.det(x[:, :order, :order]), rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda g, x: g.MatMul(x, normal(4, 2)), stepwell.CompileError, "MatMul"),
        (lambda g, x: g.Add(x, np.int64(1)), stepwell.InputError, "Add.*float32 and int64"),
        (lambda g, x: g.Einsum(x, equation="ijk"), stepwell.CompileError, "Einsum"),
        (lambda g, x: g.Dropout(x, np.float32(0.5), True, seed=1), stepwell.UnsupportedError, "Dropout.*random"),
        (
            lambda g, x: g.AveragePool(
                normal(1, 1, 11), kernel_shape=[5], strides=[3], dilations=[2], ceil_mode=1, count_include_pad=1
            ),
            stepwell.UnsupportedError,
            "AveragePool.*runtimes disagree",
        ),
        (lambda g, x: g.Cast(x, to=TensorProto.STRING), stepwell.UnsupportedError, "Cast.*strings"),
    ],
)
def test_refusals(build, error, message):
    g = Graph()
    with pytest.raises(error, match=message):
        g.compile(build(g, g.input("x", "float32", 2, 3)))
