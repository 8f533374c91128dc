"""Import a TFLite file, through TOSA."""

import functools
import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.linalg_dialect.tflite_operators import MARK
from stepwell.frontends.mlir.source import import_bytes
from stepwell.frontends.model import Model
from stepwell.options import Options
from stepwell.runtime.files import read_source

_CONVERTER = "tosa_converter_for_tflite"
_IDENTIFIER = b"TFL3"  # after the offset of the root table
CONVERTER_SECONDS = 300

if importlib.util.find_spec(_CONVERTER) is None:
    raise ModuleNotFoundError(name=_CONVERTER)
_TENSORFLOW: Any = importlib.util.find_spec("tensorflow")
if _TENSORFLOW is None:
    raise ModuleNotFoundError(name="tensorflow")


def import_model(source: Path, example_inputs: Any, options: Options) -> Model:
    data = read_source(source)
    if data[4:8] != _IDENTIFIER:
        raise InputError(f"{source} is not a TFLite model")
    tosa = _converted(source, data)  # first, since that checks the file
    if changed := _with_faulty_operators_hidden(data):
        tosa = _converted(source, changed)
    return import_bytes(source, tosa, example_inputs)


@functools.cache
def _schema() -> Any:
    """TensorFlow's classes for the format, without the seconds that importing all of it takes."""
    folder = Path(_TENSORFLOW.origin).parent
    return SimpleNamespace(**runpy.run_path(str(folder / "lite/python/schema_py_generated.py")))


def _names(enumeration: Any) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if name.isupper()}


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


def _with_faulty_operators_hidden(data: bytes) -> bytes | None:
    """Make custom operators of those whose results the converter would change. None if the model needs nothing."""
    schema = _schema()
    model = schema.ModelT.InitFromPackedBuf(data)
    names, types = _names(schema.BuiltinOperator), _names(schema.TensorType)
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            code = model.operatorCodes[operator.opcodeIndex]
            name = names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "")
            if name == "RESIZE_NEAREST_NEIGHBOR":
                model.description = MARK
            if name not in ("CAST", "FLOOR_MOD", "GELU", "LOG_SOFTMAX", "ROUND"):
                continue
            old, new = (types[graph.tensors[ends[0]].type] for ends in (operator.inputs, operator.outputs))
            if hidden := _custom_name(name, old, new, operator.builtinOptions):
                custom = schema.OperatorCodeT()
                custom.builtinCode = custom.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
                custom.customCode, model.description = hidden, MARK
                operator.opcodeIndex = len(model.operatorCodes)
                operator.builtinOptions, operator.builtinOptionsType = None, 0
                model.operatorCodes.append(custom)
    if model.description != MARK:
        return None
    builder = schema.flatbuffers.Builder(len(data))
    builder.Finish(model.Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())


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
        if "legaliz" in detail:
            raise UnsupportedError(f"{source} has an operator that cannot be converted to TOSA: {detail}")
        raise InputError(f"{source} is truncated, or not a valid TFLite model: {detail}")
    return done.stdout
