"""f16 models, whose values stay in f32 between operators."""

import numpy as np
import onnx
import pytest
from onnx_graph import Graph, assert_matches

import stepwell

X = np.array([[300, 1, -2, 0.5], [3, -400, 260, 0]], np.float16)
RANDOM = np.random.default_rng(0)


def parsed(body, functions):
    return onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17, "own": 1]>
        graph (float16[2, 4] x, bool flag) => (float16[2, 4] y) {{ {body} }}
        {functions}""")


def weight(*shape):
    return (RANDOM.normal(size=shape) / 8).astype(np.float16)


@pytest.mark.parametrize("level", [0, 2])
def test_chains_that_pass_the_range_of_f16_match_onnx_runtime(level):
    g = Graph(17)
    x = g.input("x", "float16", "n", 4)
    square = g.Mul(x, x)
    centered = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    variance = g.ReduceMean(g.Pow(centered, np.float16(2)), axes=[-1])
    image = g.Unsqueeze(square, [0, 1])
    outputs = [
        g.Div(x, g.Sqrt(g.ReduceMean(square, axes=[-1]))),
        g.Div(centered, g.Sqrt(g.Add(variance, np.float16(1e-5)))),
        g.Softmax(g.MatMul(x, g.Transpose(x))),
        g.MatMul(square, weight(4, 20) / 8),
        g.Gemm(square, weight(20, 4) / 8, weight(20), transB=1),
        g.Conv(image, weight(9, 1, 3, 3) / 8, pads=[1, 1, 1, 1]),
        g.Log(g.ReduceSum(g.Exp(g.Div(x, np.float16(10))), [1])),
        g.Pow(square, np.float32(0.5)),
        g.Cast(g.Mul(x, g.Abs(x)), to=onnx.TensorProto.FLOAT),
        g.Cast(g.Mul(x, g.Neg(x)), to=onnx.TensorProto.INT32),
        g.Greater(square, g.Mul(x, np.float16(299))),
        *g.LayerNormalization(g.Abs(x), weight(4), results=3),
    ]
    assert_matches(g.compile(*outputs, opt_level=level), g.model(*outputs).SerializeToString(), [{"x": X}], 2e-3)


def test_a_value_keeps_its_range_while_it_is_moved():
    g = Graph()
    x = g.input("x", "float16", 2, 4)
    moved = g.Transpose(g.Reshape(g.Identity(g.Concat(g.Mul(x, x), g.Abs(x), axis=0)), [2, 8]))
    moved = g.Gather(g.Pad(g.Slice(moved, [1], [8]), [0, 0, 1, 0]), [7, 0, 4, 5])
    wide = X.astype(np.float32)
    expected = np.pad(np.concatenate([wide * wide, abs(wide)]).reshape(2, 8).T[1:], [(0, 1), (0, 0)])[[7, 0, 4, 5]]
    np.testing.assert_allclose(g.compile(g.Sqrt(moved))(X), np.sqrt(expected), rtol=1e-3)


def test_functions_and_subgraphs():
    square = '<domain: "own", opset_import: ["": 17]> square (a) => (b) { b = Mul(a, a) }'
    body = """s = own.square(x)
        z = If(flag) <then_branch = a () => (float16[2, 4] p) { p = Sqrt(s) },
                      else_branch = b () => (float16[2, 4] q) { t = own.square(x)  q = Div(t, x) }>
        y = Scan(z) <num_scan_inputs = 1, body = c (float16[4] v) => (float16[4] w) { u = Mul(v, v)  w = Sqrt(u) }>"""
    program, x = stepwell.compile(parsed(body, square)), X + np.float16(0.25)
    for flag in (True, False):
        np.testing.assert_array_equal(program(x, flag), abs(x), strict=True)


def test_an_output_and_a_cast_to_f16_are_rounded():
    g = Graph()
    x = g.input("x", "float16", 2, 4)
    square, tiny = g.Mul(x, x), g.Add(x, np.float16(2**-12))
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    outputs = square, g.Sqrt(square), g.IsInf(square), g.Sqrt(g.Cast(square, to=half))
    results = g.compile(*outputs, g.Cast(g.Cast(tiny, to=half), to=single))(X)
    with np.errstate(over="ignore"):
        expected = X * X, abs(X), np.isinf(X * X), np.sqrt(X * X), (X + np.float16(2**-12)).astype(np.float32)
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, value, strict=True)


def layers():
    g, weights = Graph(), [weight(500, 64), weight(64, 64, 1, 1), weight(64, 128), weight(64, 128)]
    x = g.Relu(g.Gather(weights[0], g.input("ids", "int64", 1, 8, 8)))
    x = g.Conv(g.Transpose(x, perm=[0, 3, 1, 2]), weights[1])
    x = g.Tanh(g.MatMul(g.Reshape(g.Mul(x, x), [64, 64]), g.Mul(weights[2], np.float16(0.5))))
    return g.model(g.Gemm(x, weights[3], transB=1)), sum(w.nbytes for w in weights)


def test_weights_stay_f16():
    (model, size), ids = layers(), RANDOM.integers(500, size=(1, 8, 8))
    program = stepwell.compile(model)
    assert size <= program.memory(ids).weights < 1.1 * size
    assert_matches(program, model.SerializeToString(), [{"ids": ids}], 2e-3)


def test_products_reach_the_matrix_units():
    (model, _), ids = layers(), RANDOM.integers(500, size=(1, 8, 8))
    kernels = str(stepwell.lower(model, target="cuda:sm_80", to="asm")).split(".entry ")
    products = [kernel for kernel in kernels[1:] if "contraction" in kernel.partition("(")[0]]
    assert len(products) == 3 and all("mma.sync" in kernel for kernel in products)
    program = stepwell.compile(model, target="npu")
    assert len(program.simulate(ids).seconds) == 3
    assert_matches(program, model.SerializeToString(), [{"ids": ids}], 1e-2)


def test_operators_with_inputs_of_several_types_keep_the_stated_ones():
    g, wide = Graph(), np.ones(2, np.float32)
    x = g.input("x", "float16", 2, 4)
    image = g.Reshape(g.Div(x, np.float16(100)), [1, 2, 2, 2])
    outputs = [
        g.Resize(image, "", np.array([1, 1, 2, 2], np.float32), mode="linear"),
        g.MaxPool(image, kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
        g.Pow(np.float32(2), image),
        g.ScatterND(weight(30, 4), [[3], [7]], g.Neg(x)),
        g.Pad(weight(30, 4), [1, 0, 0, 1], g.Neg(np.float16(0.1))),
        g.CumSum(g.Abs(x), np.int64(1)),
        *g.TopK(g.Neg(x), [2], results=2),
        *g.LSTM(g.Squeeze(image, [0]), weight(1, 32, 2), weight(1, 32, 8), hidden_size=8, results=2),
    ]
    assert_matches(g.compile(*outputs), g.model(*outputs).SerializeToString(), [{"x": X}], 2e-3)
    results = g.compile(*g.BatchNormalization(image, wide, wide, wide, wide, training_mode=1, results=3))(X)
    assert [result.dtype for result in results] == [np.float16, np.float32, np.float32]


@pytest.mark.parametrize(
    "source",
    [
        "all = SequenceConstruct(x)  first = Constant<value_int = 0>()  v = SequenceAt(all, first)",
        """on = Constant<value = bool {1}>()
        v = If(on) <then_branch = a () => (float16[2, 4] p) { p = Abs(x) },
                    else_branch = b () => (float16[2, 4] q) { q = Neg(x) }>""",
    ],
    ids=["sequence", "subgraph"],
)
def test_an_input_that_comes_by_another_way_is_not_taken_for_a_weight(source):
    identity = ", ".join(map(str, np.eye(4, dtype=np.float16).view(np.uint16).ravel()))
    body = (
        f"{source}  w = Constant<value = float16[4, 4] {{{identity}}}>()  s = Mul(v, v)  m = MatMul(s, w)  y = Sqrt(m)"
    )
    np.testing.assert_array_equal(stepwell.compile(parsed(body, ""))(X, True), abs(X), strict=True)
