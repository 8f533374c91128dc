"""Import a TFLite file, through TOSA."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.files import read_source
from stepwell.frontends.mlir.source import import_bytes
from stepwell.frontends.model import Model
from stepwell.options import Options

_CONVERTER = "tosa_converter_for_tflite"
_IDENTIFIER = b"TFL3"  # after the offset of the root table
CONVERTER_SECONDS = 300

if importlib.util.find_spec(_CONVERTER) is None:
    raise ModuleNotFoundError(name=_CONVERTER)


def import_model(source: Path, example_inputs: Any, options: Options) -> Model:
    data = read_source(source)
    if data[4:8] != _IDENTIFIER:
        raise InputError(f"{source} is not a TFLite model")
    # In a process of its own: it has another build of MLIR, and may crash on a bad file.
    command = [sys.executable, "-P", "-m", f"{_CONVERTER}.cli", "--text", "--emit-debug-info"]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=CONVERTER_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{source} was not converted to TOSA in {CONVERTER_SECONDS} s") from None
    if done.returncode:
        errors = re.findall(r"error: (.{1,300})", done.stderr.decode(errors="replace"))
        detail = "; ".join(errors[:3]) or "the converter failed on it"
        if "legaliz" in detail:
            raise UnsupportedError(f"{source} has an operator that cannot be converted to TOSA: {detail}")
        raise InputError(f"{source} is truncated, or not a valid TFLite model: {detail}")
    return import_bytes(source, done.stdout, example_inputs)
