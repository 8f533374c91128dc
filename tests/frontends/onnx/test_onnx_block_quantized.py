"""Weights of a few bits with a scale for each block, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_graph import Graph, assert_matches
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

import stepwell

random = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return random.standard_normal(shape).astype(dtype)


def random_bytes(*shape):
    return random.integers(256, size=shape, dtype=np.uint8)


def model_of(graph, *outputs):
    """A model that imports ONNX Runtime's domain, and has its constants as initializers."""
    model = graph.model(*outputs)
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for node in [node for node in model.graph.node if node.op_type == "Constant"]:
        node.attribute[0].t.name = node.output[0]
        model.graph.initializer.append(node.attribute[0].t)
        model.graph.node.remove(node)
    return model


def packed_product(
    bits=4, depth=70, columns=19, block=32, dtype="float32", zeros=None, flat=False, groups=False, bias=False, **changes
):
    """A model of one `MatMulNBits`, whose input is `x`. `changes` replace some of its inputs or attributes."""
    blocks = -(-depth // block)
    inputs = {
        "codes": random_bytes(columns, blocks, block * bits // 8),
        "scales": normal(columns, blocks, dtype=dtype) / 2**bits,
        "zero_points": {
            None: "",
            "packed": random_bytes(columns, -(-blocks * bits // 8)),
            "float": random.uniform(0, 2**bits, (columns, blocks)).astype(dtype),
        }[zeros],
        "g_idx": random.permutation(np.arange(depth, dtype=np.int32) // block) if groups else "",
        "offsets": normal(columns, dtype=dtype) if bias else "",
    }
    if flat:
        inputs |= {
            name: inputs[name].ravel() for name in ("scales", "zero_points") if not isinstance(inputs[name], str)
        }
    inputs |= {name: changes.pop(name) for name in inputs.keys() & changes.keys()}
    g, attributes = Graph(), {"K": depth, "N": columns, "bits": bits, "block_size": block} | changes
    x = g.input("x", dtype, 2, "n", depth)
    return model_of(g, g.MatMulNBits(x, *inputs.values(), domain="com.microsoft", **attributes))


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"zeros": "packed", "bias": True, "accuracy_level": 1},
        {"zeros": "float", "flat": True, "block": 16},
        {"zeros": "packed", "flat": True, "dtype": "float16", "bias": True},
        {"groups": True},
        {"zeros": "float", "groups": True, "depth": 64, "dtype": "float16"},
        {"bits": 2, "zeros": "packed", "block": 16},
        {"bits": 2, "depth": 128, "columns": 1},
        {"bits": 8, "zeros": "packed"},
        {"bits": 8, "depth": 5, "block": 16},
        {"codes": random_bytes(19, 0, 16), "bias": True},
    ],
    ids=lambda case: "-".join(f"{name}_{value}" for name, value in case.items() if name != "codes") or "plain",
)
def test_product(case):
    model, dtype = packed_product(**case), case.get("dtype", "float32")
    calls = [{"x": normal(2, rows, case.get("depth", 70), dtype=dtype)} for rows in (1, 7)]
    for level in (0, 2):
        program = stepwell.compile(model, opt_level=level)
        assert_matches(program, model.SerializeToString(), calls, 1e-5 if dtype == "float32" else 2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "codes of 3 bits"),
        ({"block_size": 24}, "block size 24"),
        ({"K": 70.0}, "attribute K that is not an integer"),
        ({"K": 69}, r"A of shape \[2, .*, 70\], which must be \[2, .*, 69\]"),
        ({"N": 18}, r"B of shape \[19, 3, 16\], which must be \[18, 3, 16\]"),
        ({"codes": random_bytes(19, 3, 16).view(np.int8)}, "B of type int8"),
        ({"codes": ""}, "lacks its input b"),
        ({"scales": normal(3, 19)}, r"scales of shape \[3, 19\], which must be \[19, 3\]"),
        ({"scales": normal(19, 3, dtype="float16")}, "scales of type float16"),
        ({"zero_points": random_bytes(19, 3)}, r"zero_points of shape \[19, 3\], which must be \[19, 2\]"),
        ({"g_idx": np.zeros(69, np.int32)}, "g_idx of shape"),
        ({"offsets": normal(18)}, "bias of shape"),
        ({"weight_prepacked": 1}, "packed for one of ONNX Runtime's GPU kernels"),
    ],
)
def test_product_that_is_not_valid(changes, message):
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(packed_product(**changes))


def test_groups_with_packed_zero_points():
    """ONNX Runtime would ignore these zero points, so it is given the same ones as floats."""
    zeros = random_bytes(19, 4) & 15
    shared = {"codes": random_bytes(19, 3, 16), "scales": normal(19, 3), "g_idx": np.arange(70, dtype=np.int32) % 3}
    program = stepwell.compile(packed_product(zero_points=zeros[:, ::2] + zeros[:, 1::2] * 16, **shared))
    in_floats = packed_product(zero_points=zeros[:, :3].astype(np.float32), **shared)
    assert_matches(program, in_floats.SerializeToString(), [{"x": normal(2, 3, 70)}])


def test_group_that_is_out_of_range():
    program = stepwell.compile(packed_product(g_idx=np.arange(70, dtype=np.int32) % 4))
    with pytest.raises(IndexError, match="out of range for size 3"):
        program(normal(2, 1, 70))


def packed_gather(kind="int4", bits=4, shape=(11, 40), axis=1, dtype="float32", has_zeros=False, **changes):
    """A model of one `GatherBlockQuantized` with blocks of 16, whose input is `ids`. `shape` counts codes."""

    def codes(*sizes):
        if kind == "uint8":
            return random_bytes(*sizes[:-1], -(-sizes[-1] * bits // 8))
        return (random_bytes(*sizes) & 15).view(getattr(ml_dtypes, kind))

    blocks = [-(-size // 16) if dim == axis else size for dim, size in enumerate(shape)]
    scales = changes.pop("scales", normal(*blocks, dtype=dtype))
    zeros = changes.pop("zero_points", codes(*blocks) if has_zeros else "")
    g, attributes = Graph(), {"quantize_axis": axis, "block_size": 16, "bits": bits} | changes
    ids = g.input("ids", "int64", 2, "n")
    return model_of(g, g.GatherBlockQuantized(codes(*shape), ids, scales, zeros, domain="com.microsoft", **attributes))


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"has_zeros": True, "dtype": "float16", "shape": (11, 37)},
        {"kind": "uint4"},
        {"kind": "uint4", "has_zeros": True, "shape": (19, 11, 3), "axis": 0, "gather_axis": -2},
        {"kind": "uint8"},
        {"kind": "uint8", "has_zeros": True},
        {"kind": "uint8", "bits": 2, "has_zeros": True, "shape": (11, 3, 80), "axis": 2},
        {"kind": "uint8", "bits": 8},
        {"kind": "uint8", "bits": 8, "has_zeros": True},
        {"kind": "float4_e2m1fn", "scales": normal(1, 1), "block_size": 0},
    ],
    ids=lambda case: "-".join(f"{name}_{value}" for name, value in case.items() if name != "scales") or "plain",
)
def test_gather(case):
    model = packed_gather(**case)
    calls = [{"ids": [[0, 10, -1], [-11, 4, 4]]}, {"ids": [[11], [-12]]}]  # those out of range give zeros
    for level in (0, 2):
        assert_matches(stepwell.compile(model, opt_level=level), model.SerializeToString(), calls, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "uint8", "bits": 5}, "codes of 5 bits"),
        ({"kind": "uint8", "axis": 0}, "blocks along axis 0, which must be its last"),
        ({"bits": 8}, "bits = 8 for data of type int4"),
        ({"block_size": 0}, "block size 0"),
        ({"gather_axis": 2}, "axis 2"),
        ({"scales": normal(11, 2)}, r"scales of shape \[11, 2\], which must be \[11, 3\]"),
        ({"zero_points": random_bytes(11, 3)}, "zero_points of type uint8, which must be int4"),
        ({"kind": "uint8", "zero_points": random_bytes(11, 3)}, r"which must be \[11, 2\]"),
    ],
)
def test_gather_that_is_not_valid(changes, message):
    with pytest.raises(stepwell.CompileError, match=message):
        stepwell.compile(packed_gather(**changes))


def quantized_network(form, is_symmetric, bits=4, words=23, width=80, columns=37):
    """An embedding and two products, as ONNX Runtime's quantizer writes them. The input is `ids`."""
    g = Graph()
    x = g.Gather(normal(words, width), g.input("ids", "int64", "n"))
    model = model_of(g, g.MatMul(g.Relu(g.MatMul(x, normal(width, columns))), normal(columns, 6)))
    output = model.graph.output[0]
    output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, ["n", 6]))
    for node in model.graph.node:
        node.name = node.output[0]
    operators = ("MatMul", "Gather") if (bits, form) == (4, QuantFormat.QOperator) else ("MatMul",)
    config = DefaultWeightOnlyQuantConfig(
        32, is_symmetric, quant_format=form, op_types_to_quantize=operators, bits=bits
    )
    quantizer = MatMulNBitsQuantizer(model, bits=bits, algo_config=config)
    quantizer.process()
    return quantizer.model.model


@pytest.mark.parametrize(
    ("form", "is_symmetric", "bits", "operators"),
    [
        (QuantFormat.QOperator, True, 4, "MatMulNBits GatherBlockQuantized"),
        (QuantFormat.QOperator, False, 4, "MatMulNBits GatherBlockQuantized"),
        (QuantFormat.QOperator, False, 2, "MatMulNBits"),
        (QuantFormat.QOperator, False, 8, "MatMulNBits"),
        (QuantFormat.QDQ, True, 4, "DequantizeLinear"),
        (QuantFormat.QDQ, False, 4, "DequantizeLinear"),
    ],
)
def test_files_of_the_quantizer(form, is_symmetric, bits, operators, tmp_path):
    model, path = quantized_network(form, is_symmetric, bits), tmp_path / "model.onnx"
    assert set(operators.split()) <= {node.op_type for node in model.graph.node}
    whole = model.SerializeToString()
    onnx.save(model, path, save_as_external_data=True, size_threshold=100)
    assert_matches(stepwell.compile(path), whole, [{"ids": [3]}, {"ids": random.integers(23, size=9)}])


@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_the_weights_stay_narrow(form, is_symmetric):
    model, ids = quantized_network(form, is_symmetric, words=16, width=256, columns=960), np.arange(16)
    program = stepwell.compile(model)
    assert_matches(program, model.SerializeToString(), [{"ids": ids}])
    memory, count = program.memory(ids), 256 * 960
    assert memory.by_type["int4"] >= count // 2 and memory.weights < 0.9 * count
    assert program._artifact.prepare.live_bytes < count
