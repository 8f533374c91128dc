"""ONNX files as they are published, and what is said of bad ones."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import stepwell
from stepwell import StepwellError

node = helper.make_node
X = np.arange(200, dtype=np.float32).reshape(2, 100)
W = np.linspace(-1, 1, 100, dtype=np.float32)


def make(nodes=None, weight=None, functions=()):
    weight = weight or numpy_helper.from_array(W, "w")
    inputs = [
        helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 100]),
        helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims),
    ]
    nodes = nodes or [node("Add", ["x", "w"], ["y"])]
    graph = helper.make_graph(nodes, "model", inputs, [onnx.ValueInfoProto(name="y")], [weight])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions)


def external(location, offset=0):
    tensor = TensorProto(name="w", dims=[100], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": offset, "length": W.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    return make(weight=tensor)


def function(name, nodes, attributes=()):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["x"], ["y"], nodes, opsets, attributes)


def call(name, source="x", result="y", **attributes):
    return node(name, [source], [result], domain="own", **attributes)


def test_external_data_past_2_gb_through_a_cache_of_links(tmp_path):
    blobs, folder, offset = tmp_path / "blobs", tmp_path / "un modèle", 2**31 + 2
    blobs.mkdir()
    folder.mkdir()
    with (blobs / "a").open("wb") as file:
        file.seek(offset)
        file.write(W.tobytes())
    (blobs / "b").write_bytes(external("w.data", offset).SerializeToString())
    (folder / "w.data").symlink_to("../blobs/a")
    (folder / "M.ONNX").symlink_to("../blobs/b")
    np.testing.assert_array_equal(stepwell.compile(folder / "M.ONNX")(X), X + W)


def test_functions_nested_up_to_the_limit():
    np.testing.assert_array_equal(stepwell.compile(chain(29, 1))(X), -X)


def test_nested_functions_and_nodes_out_of_order():
    def passing(inner):
        inner.attribute.add(name="alpha", ref_attr_name="alpha", type=onnx.AttributeProto.FLOAT)
        return [inner]

    functions = [
        function("Inner", passing(node("LeakyRelu", ["x"], ["y"])), ["alpha"]),
        function("Outer", passing(call("Inner")), ["alpha"]),
    ]
    model = make([call("Outer", "t", alpha=0.5), node("Mul", ["x", "w"], ["t"])], functions=functions)
    before = model.SerializeToString()
    np.testing.assert_array_equal(stepwell.compile(model)(X), np.maximum(X * W, X * W / 2))
    assert model.SerializeToString() == before


def test_a_question_mark_names_no_dimension():
    model = make([node("Neg", ["x"], ["y"])])
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "?"
    np.testing.assert_array_equal(stepwell.compile(model)(X), -X)


def test_a_branch_that_lists_its_initializer_as_an_input():
    branch = make([node("Add", ["x", "w"], ["t"])]).graph
    branch.output[0].name = "t"
    del branch.input[0]
    nodes = [
        node("Constant", [], ["c"], value=numpy_helper.from_array(np.array(True))),
        node("If", ["c"], ["y"], then_branch=branch, else_branch=branch),
    ]
    np.testing.assert_array_equal(stepwell.compile(make(nodes, numpy_helper.from_array(-W, "v")))(X), X + W)


def chain(depth, width):
    def calls(name):
        values = ["x", *(f"t{n}" for n in range(width - 1)), "y"]
        return [call(name, *pair) for pair in itertools.pairwise(values)]

    functions = [function(f"F{n}", calls(f"F{n + 1}")) for n in range(depth)]
    return make([call("F0")], functions=[*functions, function(f"F{depth}", [node("Neg", ["x"], ["y"])])])


def importing(**opsets):
    return helper.make_model(make().graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()])


BAD = {
    "is empty": b"",
    "truncated": make().SerializeToString()[:-300],
    "not an ONNX model": b"<html>Not found</html>",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "is missing": external("none.data"),
    "too short": external("w.data", 4),
    r"'\.\./w.data', is not a file in the model's folder": external("../w.data"),
    "'link', is not a file in the model's folder": external("link"),
    "'z', which is not defined": make([node("Add", ["x", "z"], ["y"])]),
    "cycle": make([node("Neg", ["y"], ["t"]), node("Neg", ["t"], ["y"])]),
    "float32 and float64": make(weight=numpy_helper.from_array(W.astype(np.float64), "w")),
    "lacks its input B": make([node("Add", ["x"], ["y"])]),
    "lacks its input data_0": make([node("Sum", ["x", "", "x"], ["y"])]),
    "lacks its attribute axis": make([node("Concat", ["x", "x"], ["y"])]),
    "axis of type FLOAT, which must be INT": make([node("Softmax", ["x"], ["y"], axis=0.5)]),
    "cannot take float32 as its input indices": make([node("Gather", ["x", "w"], ["y"])]),
    "'w' is defined twice": make([node("Neg", ["x"], ["w"]), node("Add", ["x", "w"], ["y"])]),
    "F is defined twice": make([call("F")], functions=[function("F", [node("Neg", ["x"], ["y"])])] * 2),
    "F has 2 outputs": make([node("F", ["x"], ["t", "y"], domain="own")], functions=[function("F", [])]),
    "no opset of those": importing(own=1),
    "imports the opsets": importing(own=2**40),
    "not UTF-8": external("w.data").SerializeToString().replace(b"w.data", b"\xe9.data"),
    "rank 65": make([node("Constant", [], ["s"], value_ints=[1] * 65), node("ConstantOfShape", ["s"], ["y"])]),
    "does not fit its shape": make(weight=TensorProto(name="w", dims=[2**50], data_type=1, float_data=[1])),
    "operator Shrug": make([node("Shrug", ["x"], ["y"])]),
    "recursive": make([call("F")], functions=[function("F", [call("F")])]),
    "30 deep": chain(30, 1),
    "500000 nodes": chain(20, 4),
    "256 GiB": make([node("Constant", [], ["s"], value_ints=[2**24, 2**24]), node("ConstantOfShape", ["s"], ["y"])]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause, tmp_path):
    folder, content = tmp_path / "model", BAD[cause]
    folder.mkdir()
    for place in (tmp_path, folder):
        (place / "w.data").write_bytes(W.tobytes())
    (folder / "link").symlink_to(tmp_path / "w.data")
    (folder / "m.onnx").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(StepwellError, match=cause):
        stepwell.compile(folder / "m.onnx")


def test_arguments_that_do_not_fit():
    with pytest.raises(StepwellError, match="must be float32, not float64"):
        stepwell.compile(make(), (X.astype(np.float64),))
    with pytest.raises(StepwellError, match="give the model's path"):
        stepwell.compile(external("w.data"))
    for option in ("dynamic_shapes", "decompositions"):
        with pytest.raises(StepwellError, match=f"{option} is for PyTorch"):
            stepwell.compile(make(), **{option: {}})
