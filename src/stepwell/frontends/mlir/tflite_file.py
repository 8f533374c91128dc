"""Read a TFLite file into one whole flatbuffer, and refuse what the converter to TOSA would misread in silence."""

import functools
import importlib.util
import math
import runpy
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from stepwell.errors import InputError, UnsupportedError
from stepwell.runtime.files import read_source

_IDENTIFIER = b"TFL3"  # after the offset of the root table
_MOST_BYTES = 2**31 - 2**26  # of weights: a flatbuffer holds less than 2 GiB, and the graph needs some of that

_TENSORFLOW: Any = importlib.util.find_spec("tensorflow")
if _TENSORFLOW is None:
    raise ModuleNotFoundError(name="tensorflow")


@functools.cache
def schema() -> Any:
    """Load TensorFlow's classes for the file format, without the seconds that importing all of it takes."""
    folder = Path(_TENSORFLOW.origin).parent
    return SimpleNamespace(**runpy.run_path(str(folder / "lite/python/schema_py_generated.py")))


@functools.cache
def names_in(enumeration: Any) -> dict[int, str]:
    """The names of one of the schema's enumerations, by number."""
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


def operator_name(model: Any, operator: Any) -> str:
    """The name of a built-in operator, such as "CONV_2D", or an empty string if the schema does not know it."""
    code = model.operatorCodes[operator.opcodeIndex]
    return names_in(schema().BuiltinOperator).get(max(code.builtinCode, code.deprecatedBuiltinCode), "")


def read_model(path: Path) -> Any:
    """The file as the schema's `ModelT`, in which every buffer holds its own data."""
    data = read_source(path)
    if data[4:8] != _IDENTIFIER:
        raise InputError(f"{path} is not a TFLite model")
    with reading(path):
        model = schema().ModelT.InitFromPackedBuf(data)
        _take_in_buffers(path, model, data)
        for graph in model.subgraphs:
            _check_operators(path, model, graph)
            _check_tensors(path, model, graph)
    return model


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for the errors that a damaged table gives. The schema's classes verify nothing."""
    try:
        yield
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise invalid(path, f"its tables cannot be read ({error})") from None


def packed(model: Any) -> bytes:
    """The bytes of a file that holds a `ModelT`."""
    builder = schema().flatbuffers.Builder()
    builder.Finish(model.Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())


def invalid(path: Path, problem: str) -> InputError:
    return InputError(f"{path} is truncated, or not a valid TFLite model: {problem}")


def _take_in_buffers(path: Path, model: Any, data: bytes) -> None:
    """Copy in the buffers that lie after the flatbuffer, where the converter does not look.

    An offset of 0 or 1 means that a buffer has no such data.
    """
    outside = [buffer for buffer in model.buffers or () if buffer.offset > 1]
    if (end := max((buffer.offset + buffer.size for buffer in outside), default=0)) > len(data):
        raise invalid(path, f"it has {len(data)} bytes, and its weights end at {end}")
    if (total := sum(buffer.size for buffer in outside)) > _MOST_BYTES:
        raise UnsupportedError(f"{path} has {total >> 20} MiB of weights, and the limit is {_MOST_BYTES >> 20} MiB")
    for buffer in outside:
        buffer.data = np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
    for buffer in model.buffers or ():
        buffer.offset = buffer.size = 0


def _check_operators(path: Path, model: Any, graph: Any) -> None:
    for operator in graph.operators or ():
        name, options = operator_name(model, operator), operator.builtinOptions
        if name == "CUSTOM":
            custom = model.operatorCodes[operator.opcodeIndex].customCode.decode(errors="replace")
            raise UnsupportedError(f"{path}: the custom operator {custom} is not supported")
        if name == "FULLY_CONNECTED" and options and options.weightsFormat:
            raise UnsupportedError(f"{path}: {name} with shuffled weights is not supported")
        if name == "STRIDED_SLICE" and options and options.offset:
            raise UnsupportedError(f"{path}: {name} whose ends are offsets from its starts is not supported")


def _check_tensors(path: Path, model: Any, graph: Any) -> None:
    """Every tensor that is read must be an input, a result, or a dense constant whose data is in the file."""

    def listed(*vectors: Any) -> set[int]:
        return {int(number) for vector in vectors if vector is not None for number in vector if number >= 0}

    operators = graph.operators or ()
    read = listed(graph.outputs, *(operator.inputs for operator in operators))
    for number in sorted(read - listed(graph.inputs, *(operator.outputs for operator in operators))):
        tensor = graph.tensors[number]
        what = f"the tensor {(tensor.name or b'').decode(errors='replace')!r}"
        refusals = {
            "is sparse": tensor.sparsity,
            "is a variable": tensor.isVariable,
            "has its data in another file": getattr(tensor, "externalBuffer", 0),
            "is quantized by blocks or in a custom way": tensor.quantization and tensor.quantization.detailsType,
        }
        if reason := next((reason for reason, applies in refusals.items() if applies), None):
            raise UnsupportedError(f"{path}: {what} {reason}, which is not supported")
        data, shape = model.buffers[tensor.buffer].data, () if tensor.shape is None else tensor.shape.tolist()
        if math.prod(shape) and (data is None or not len(data)):
            raise invalid(path, f"{what} has no data")
