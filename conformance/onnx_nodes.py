"""One of the ONNX standard's node tests, on Stepwell or on ONNX Runtime."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import stepwell
from conformance.outcomes import ERROR, EXACT, PASS, RANDOM, UNSUPPORTED, WRONG, first_line
from stepwell import onnx_backend


class Case(NamedTuple):
    name: str
    model: bytes
    data_sets: list
    rtol: float
    atol: float


def cases():
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    return [Case(test.name, test.model.SerializeToString(), test.data_sets, test.rtol, test.atol) for test in tests]


def _arrays(values):
    return [onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value for value in values]


def _stepwell(case, opt_level, target):
    model = onnx.ModelProto.FromString(case.model)
    return onnx_backend.prepare(model, target=target, opt_level=opt_level, threads=1).run


def _onnx_runtime(case):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(case.model, options, providers=["CPUExecutionProvider"])
    names = [value.name for value in onnx.ModelProto.FromString(case.model).graph.input]
    return lambda inputs: session.run(
        None, {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in zip(names, inputs)}
    )


def _widened(x):
    return x.astype(np.float64) if x.dtype in (np.float16, np.float32) else x


def _in_float64(case):
    """The same case, with the expected values that ONNX's reference gives when its floats are widened."""
    model, data_sets = onnx.ModelProto.FromString(case.model), []
    for attribute in [attribute for node in model.graph.node for attribute in node.attribute]:
        if attribute.name == "to" and attribute.i in (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT):
            attribute.i = onnx.TensorProto.DOUBLE
        elif attribute.HasField("t"):
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(_widened(onnx.numpy_helper.to_array(attribute.t))))
    reference = ReferenceEvaluator(model)
    for inputs, expected in case.data_sets:
        wide = [_widened(np.asarray(x)) for x in _arrays(inputs)]
        found = reference.run(None, dict(zip(reference.input_names, wide)))
        data_sets.append((inputs, [x.astype(like.dtype) for x, like in zip(found, _arrays(expected))]))
    return case._replace(data_sets=data_sets)


def _outcome(case, prepare):
    try:
        call = prepare()
        results = [call(_arrays(inputs)) for inputs, _ in case.data_sets]
    except stepwell.UnsupportedError as error:
        return UNSUPPORTED, first_line(error)
    except Exception as error:
        return ERROR, f"{type(error).__name__}: {error}"
    try:
        for actual, (_, expected) in zip(results, case.data_sets):
            Runner.assert_similar_outputs(_arrays(expected), actual, case.rtol, case.atol)
    except (AssertionError, AttributeError, TypeError) as error:  # the last two, for a result that is not an array
        return WRONG, " ".join(str(error).split())
    return PASS, ""


def _is_random(case):
    nodes = onnx.ModelProto.FromString(case.model).graph.node
    return any(node.op_type.startswith(("Random", "Bernoulli", "Multinomial")) for node in nodes)


def _has_expected_types(case, call):
    return all(
        [(x.shape, x.dtype) for x in call(_arrays(inputs))] == [(x.shape, x.dtype) for x in _arrays(expected)]
        for inputs, expected in case.data_sets
    )


def run(case, opt_level, target="cpu"):
    """Return the outcome, and a line of detail."""
    prepare = functools.partial(_stepwell, case, opt_level, target)
    outcome, detail = _outcome(case, prepare)
    if outcome == WRONG and _is_random(case):
        return (RANDOM, "") if _has_expected_types(case, prepare()) else (WRONG, detail)
    if outcome == WRONG:
        with contextlib.suppress(Exception):  # the reference does not take every model in float64
            outcome = EXACT if _outcome(_in_float64(case), prepare)[0] == PASS else WRONG
    return outcome, detail


def run_on_onnx_runtime(case):
    return _outcome(case, functools.partial(_onnx_runtime, case))
