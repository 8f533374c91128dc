"""Floats of 8 bits or fewer and integers of fewer, against `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_graph import Graph

import stepwell

FLOATS = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn float6_e2m3fn float6_e3m2fn".split()
INTEGERS = ["int4", "uint4", "int2", "uint2"]


def number_of(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(name))


def every_value(name):
    bits = (ml_dtypes.iinfo if name in INTEGERS else ml_dtypes.finfo)(np.dtype(name)).bits
    return np.arange(2**bits, dtype=np.uint8).view(name)


def assert_same_floats(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_every_code_decodes():
    g, values = Graph(opset=28), {name: every_value(name) for name in [*FLOATS, *INTEGERS, "float8_e8m0fnu"]}
    program = g.compile(*(g.Cast(g.input(name, name, "n" + name), to=TensorProto.FLOAT) for name in values))
    for actual, x in zip(program(**values), values.values(), strict=True):
        assert_same_floats(actual, x.astype(np.float32))


@pytest.mark.parametrize("opt_level", [0, 2])
def test_every_half_rounds(opt_level):
    g, x = Graph(opset=28), np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[~np.isnan(x)]
    given = g.input("x", "float16", "n")
    outputs = [g.Cast(given, to=number_of(name), saturate=saturate) for name in FLOATS for saturate in (0, 1)]
    results = g.compile(*outputs, opt_level=opt_level)(x)
    for name, plain, saturated in zip(FLOATS, results[::2], results[1::2], strict=True):
        most = float(ml_dtypes.finfo(np.dtype(name)).max)
        assert_same_floats(plain, x.astype(name))
        assert_same_floats(saturated, x.clip(-most, most).astype(name))


def test_weights_move_and_dequantize():
    g, weight = Graph(opset=25), np.tile(every_value("int4"), (7, 1))
    scale = np.linspace(0.5, 2, 12, dtype=np.float32).reshape(4, 3)
    rows = g.Gather(weight, g.input("rows", "int64", 3))
    moved, real = g.compile(rows, g.DequantizeLinear(g.Transpose(rows), scale, axis=0, block_size=4))(
        np.int64([6, 0, 2])
    )
    assert_same_floats(moved, weight[:3])
    np.testing.assert_array_equal(real, weight[:3].T.astype(np.float32) * scale.repeat(4, 0))


@pytest.mark.parametrize("name", ["float8_e5m2", "int4"])
def test_arithmetic_is_refused(name):
    g = Graph(opset=25)
    with pytest.raises(stepwell.CompileError, match=f"Neg.*{name}"):
        g.compile(g.Neg(g.input("x", name, 3)))


def test_packed_blocks():
    sizes = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
    g, random = Graph(opset=29), np.random.default_rng(0)
    inputs = {name: random.integers(256, size=6 * size, dtype=np.uint8) for name, size in sizes.items()}
    inputs["mxfp4"][0] = 255
    outputs = [
        g.DequantizePacked(g.input(name, "uint8", len(x)), format=f"gguf:{name}", shape=[3, 64])
        for name, x in inputs.items()
    ]
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(g.model(*outputs)).run(None, inputs)
    for actual, wanted in zip(g.compile(*outputs)(**inputs), expected, strict=True):
        assert_same_floats(actual, wanted)
