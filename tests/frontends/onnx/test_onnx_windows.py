"""Windows, resampling, recurrent layers and suppression, with open dimensions, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import stepwell

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def check(cases, dims, feeds, opset=19, opt_level=2):
    """Each case is an operator, its inputs as names or constants, its attributes, and maybe a number of outputs."""
    nodes, weights = [], []
    for number, (name, inputs, attributes, *count) in enumerate(cases):
        names = [x if isinstance(x, str) else f"w{number}_{n}" for n, x in enumerate(inputs)]
        weights += [numpy_helper.from_array(x, key) for x, key in zip(inputs, names) if not isinstance(x, str)]
        nodes.append(
            helper.make_node(name, names, [f"{name}{number}_{n}" for n in range(sum(count) or 1)], **attributes)
        )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feeds[0][name].dtype), shape)
        for name, shape in dims.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output]
    graph = helper.make_graph(nodes, "cases", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    program, session = (
        stepwell.compile(model, opt_level=opt_level),
        onnxruntime.InferenceSession(model.SerializeToString()),
    )
    for feed in feeds:
        for output, found, wanted in zip(outputs, program(**feed), session.run(None, feed), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, err_msg=output.name, strict=True)


IMAGES = {"x": ["n", 4, "h", "w"]}, [{"x": normal(2, 4, 7, 10)}, {"x": normal(1, 4, 12, 5)}]


@pytest.mark.parametrize("opt_level", [0, 2])
def test_windows(opt_level):
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1}
    cases = [
        ("Conv", ["x", normal(6, 2, 3, 2), normal(6)], {"group": 2, "pads": [0, 1, 2, 0], "dilations": [1, 2]}),
        ("Conv", ["x", normal(5, 4, 3, 4)], {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
        ("ConvTranspose", ["x", normal(4, 3, 3, 2)], {"strides": [2, 1], "pads": [1, 0, 0, 1], "group": 2}),
        ("MaxPool", ["x"], window | {"storage_order": 1}, 2),
        ("AveragePool", ["x"], window),
        ("AveragePool", ["x"], {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 1, 1, 0]}),
        ("GlobalLpPool", ["x"], {"p": 3}),
    ]
    check(cases, *IMAGES, opt_level=opt_level)


def test_resizing():
    cases = [
        (
            "Resize",
            ["x", "", floats(1, 1, 2, 3)],
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
        ("Resize", ["x", "", floats(1, 1, 0.6, 1.7)], {"mode": "linear"}),
        ("Resize", ["x", "", "", np.array([4, 3])], {"mode": "cubic", "axes": [2, 3]}),
        ("Resize", ["x", "", floats(1, 1, 0.5, 0.5)], {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
    ]
    check(cases, *IMAGES)


def test_old_resizing():
    cases = [("Upsample", ["x", floats(1, 1, 2, 1.5)], {"mode": mode}) for mode in ("nearest", "linear")]
    check(cases, *IMAGES, opset=9)


def test_sampling():
    rois, images = np.abs(normal(3, 4)).cumsum(1) * 3, np.zeros(3, np.int64)
    cases = [
        ("GridSample", ["x", normal(1, 3, 5, 2)], {"padding_mode": "reflection"}),
        ("GridSample", ["x", normal(1, 3, 5, 2)], {"mode": "nearest", "align_corners": 1}),
        ("RoiAlign", ["x", rois, images], {"output_height": 2, "output_width": 3}),
    ]
    check(cases, {"x": [1, 4, "h", "w"]}, IMAGES[1][1:])


def test_recurrent_layers():
    def operands(gates, ways):
        return ["x", normal(ways, gates * 5, 3), normal(ways, gates * 5, 5) / 2, normal(ways, gates * 10), "lengths"]

    cases = [
        ("LSTM", [*operands(4, 2), "", "", normal(2, 15)], {"hidden_size": 5, "direction": "bidirectional"}, 3),
        ("GRU", operands(3, 1), {"hidden_size": 5, "direction": "reverse", "linear_before_reset": 1}, 2),
        ("RNN", operands(1, 1), {"hidden_size": 5, "activations": ["Relu"], "clip": 2.0}, 2),
    ]
    feeds = [{"x": normal(max(ends), len(ends), 3), "lengths": np.array(ends, np.int32)} for ends in ([4, 1, 3], [1])]
    check(cases, {"x": ["steps", "batch", 3], "lengths": ["batch"]}, feeds)


def test_suppression():
    cases = [
        ("NonMaxSuppression", ["boxes", "scores", np.array([most]), floats(0.2), floats(-0.5)], {}) for most in (3, 99)
    ]
    feeds = [{"boxes": normal(2, count, 4), "scores": normal(2, 3, count)} for count in (37, 1)]
    check(cases, {"boxes": [2, "count", 4], "scores": [2, 3, "count"]}, feeds)
