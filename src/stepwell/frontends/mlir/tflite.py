"""Import a TFLite file, through TOSA."""

import copy
import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.mlir.source import import_bytes
from stepwell.frontends.mlir.tflite_file import invalid, names_in, operator_name, packed, read_model, reading, schema
from stepwell.frontends.model import Model
from stepwell.options import Options
from stepwell.to_linalg.linalg.tflite_operators import FULLY_CONNECTED, MARK

_CONVERTER = "tosa_converter_for_tflite"
CONVERTER_SECONDS = 300

if importlib.util.find_spec(_CONVERTER) is None:
    raise ModuleNotFoundError(name=_CONVERTER)


def import_model(source: Path, example_inputs: Any, options: Options) -> Model:
    model = read_model(source)
    model.description = MARK
    with reading(source):
        for graph in model.subgraphs:
            graph.operators = [part for old in graph.operators or () for part in _corrected(model, graph, old)]
        data = packed(model)
    return import_bytes(source, _converted(source, data), example_inputs)


def _corrected(model: Any, graph: Any, operator: Any) -> list[Any]:
    """What to give the converter in place of an operator, so that its results end up being the interpreter's."""
    name, options = operator_name(model, operator), operator.builtinOptions
    if name == "FULLY_CONNECTED":
        result = graph.tensors[operator.outputs[0]]
        result.name = (result.name or b"") + FULLY_CONNECTED.encode()
    elif name.endswith("POOL_2D") and options and options.fusedActivationFunction:
        return [operator, _unfused_activation(model, graph, operator)]
    elif name == "SPLIT_V":
        _state_sizes(model, graph, operator)
    elif name in ("CAST", "FLOOR_MOD", "GELU", "LOG_SOFTMAX", "ROUND"):
        types = names_in(schema().TensorType)
        old, new = (types[graph.tensors[ends[0]].type] for ends in (operator.inputs, operator.outputs))
        if hidden := _custom_name(name, old, new, options):
            _hide(model, operator, hidden)
    return [operator]


def _add_code(model: Any, name: str, custom_name: str | None = None) -> int:
    """Add a kind of operator to a model's table, and return its number there."""
    code, number = schema().OperatorCodeT(), getattr(schema().BuiltinOperator, name)
    code.builtinCode, code.deprecatedBuiltinCode, code.customCode = number, min(number, 127), custom_name
    model.operatorCodes.append(code)
    return len(model.operatorCodes) - 1


def _hide(model: Any, operator: Any, name: str) -> None:
    """Make an operator a custom one, which the converter passes on for Stepwell to lower or to refuse."""
    operator.opcodeIndex = _add_code(model, "CUSTOM", name)
    operator.builtinOptions, operator.builtinOptionsType = None, 0


def _unfused_activation(model: Any, graph: Any, pool: Any) -> Any:
    """Take a pool's activation, which the converter would drop, out into an operator that follows it."""
    activation = schema().OperatorT()
    name = names_in(schema().ActivationFunctionType)[pool.builtinOptions.fusedActivationFunction]
    activation.opcodeIndex = _add_code(model, name)
    activation.inputs, activation.outputs = [len(graph.tensors)], pool.outputs
    graph.tensors.append(copy.copy(graph.tensors[pool.outputs[0]]))
    pool.outputs, pool.builtinOptions.fusedActivationFunction = activation.inputs, 0
    return activation


def _state_sizes(model: Any, graph: Any, split: Any) -> None:
    """Work out the size of a split's piece that is given as -1, which the converter gets wrong."""
    whole, listed, axis = (graph.tensors[number] for number in split.inputs)
    sizes, axes = (model.buffers[tensor.buffer].data for tensor in (listed, axis))
    if sizes is None or axes is None:
        return  # they are not constants, and the converter refuses that
    sizes = sizes.view(np.int64 if listed.type == schema().TensorType.INT64 else np.int32)
    if -1 not in sizes:
        return
    length = (whole.shape if whole.shapeSignature is None else whole.shapeSignature)[axes.view(np.int32)[0]]
    if length < 0:
        _hide(model, split, "SPLIT_V of an open dimension")
        return
    stated, buffer = copy.copy(listed), schema().BufferT()
    buffer.data = np.where(sizes == -1, length - sizes.sum() - 1, sizes).astype(sizes.dtype).view(np.uint8)
    stated.buffer, split.inputs = len(model.buffers), [split.inputs[0], len(graph.tensors), split.inputs[2]]
    model.buffers.append(buffer)
    graph.tensors.append(stated)


def _custom_name(name: str, old: str, new: str, options: Any) -> str | None:
    """What to hide an operator as, given the types that it takes and gives. None if the converter gets it right."""
    if name == "CAST":
        if {old, new} & {"UINT16", "UINT32", "UINT64"} or old == new == "UINT8":
            return f"CAST from {old} to {new}"
        if "INT" not in new:
            return None
        return "CAST from UINT8" if old == "UINT8" else "CAST to UINT8" if new == "UINT8" else name
    is_right = "FLOAT" not in new or (name == "GELU" and options and options.approximate)
    return None if is_right and name != "FLOOR_MOD" else name


def _converted(source: Path, data: bytes) -> bytes:
    # In a process of its own: it has another build of MLIR, and may crash on a bad file.
    command = [sys.executable, "-P", "-m", f"{_CONVERTER}.cli", "--text", "--emit-debug-info"]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=CONVERTER_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{source} was not converted to TOSA in {CONVERTER_SECONDS} s") from None
    if done.returncode:
        errors = re.findall(r"error: (.{1,300})", done.stderr.decode(errors="replace").replace("<stdin>", str(source)))
        detail = "; ".join(errors[:3]) or "the converter failed on it"
        if "legaliz" in detail or "'tosa." in detail:
            raise UnsupportedError(f"{source} has an operator that cannot be converted to TOSA: {detail}")
        raise invalid(source, detail)
    return done.stdout
