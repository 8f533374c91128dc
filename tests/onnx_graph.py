"""Write an ONNX graph by calling its operators, and compare it with ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import stepwell

_numbers = itertools.count()


class Graph:
    """`graph.Add(x, [1])` adds a node and returns the name of its result. An input that is no name is a constant."""

    def __init__(self, opset=21):
        self.opset, self._nodes, self._inputs = opset, [], []

    def input(self, name, dtype, *dims):
        type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, type, dims))
        return name

    def __getattr__(self, operator):
        def add(*inputs, results=1, **attributes):
            names = [
                x if isinstance(x, str) else self.Constant(value=numpy_helper.from_array(np.asarray(x))) for x in inputs
            ]
            outputs = [f"{operator.lower()}_{next(_numbers)}" for _ in range(results)]
            self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
            return outputs[0] if results == 1 else outputs

        return add

    def body(self, *outputs):
        return helper.make_graph(self._nodes, "graph", self._inputs, [onnx.ValueInfoProto(name=x) for x in outputs])

    def model(self, *outputs):
        domains = {node.domain for node in self._nodes} - {""}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(self.body(*outputs), opset_imports=opsets, ir_version=9)

    def compile(self, *outputs, **options):
        return stepwell.compile(self.model(*outputs), **options)

    def check(self, outputs, calls, levels=(0, 2)):
        """Compile once for each level, and compare every call. Returns the last program."""
        for level in levels:
            program = self.compile(*outputs, opt_level=level)
            assert_matches(program, self.model(*outputs).SerializeToString(), calls)
        return program


def assert_matches(program, model, calls, tolerance=1e-5):
    """`tolerance` is a share of the largest expected float."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    for number, call in enumerate(calls):
        inputs = {name: np.asarray(value) for name, value in call.items()}
        results = program(**inputs)
        results = results if isinstance(results, tuple) else (results,)
        for output, actual, expected in zip(session.get_outputs(), results, session.run(None, inputs), strict=True):
            allowed = tolerance * np.abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
            message = f"{output.name} in call {number}"
            np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, err_msg=message, strict=True)


def measured_sizes(program, open_dimensions):
    return len(program._artifact.main.symbols) - open_dimensions
