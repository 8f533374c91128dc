"""Import an ONNX model for `stepwell.compile`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.model import Model, example_shapes
from stepwell.frontends.onnx.importer import import_graph, opsets_of
from stepwell.frontends.onnx.structure import check_limits, check_names, inputs_of
from stepwell.frontends.onnx.tensors import Tensors, external_files
from stepwell.options import Options
from stepwell.runtime.arrays import kind_of
from stepwell.runtime.files import read_source
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.onnx.lowering import DTYPES


def import_model(source: Path | onnx.ModelProto, example_inputs: Any, options: Options) -> Model:
    if options.dynamic_shapes is not None:
        raise InputError("dynamic_shapes is for PyTorch: an ONNX model states which of its dimensions are open")
    if options.decompositions is not None:
        raise InputError("decompositions is for PyTorch's operators: an ONNX model defines its own in local functions")
    path = source if isinstance(source, Path) else None
    model = _parse(source) if isinstance(source, Path) else source
    _check(model, str(path or "the ModelProto"))
    inputs = inputs_of(model.graph)
    shapes = example_shapes(example_inputs, [value.name for value in inputs])
    if shapes:
        _check_dtypes(inputs, example_inputs)
    return replace(import_graph(model, inputs, shapes, Tensors(path)), sources=external_files(model, path))


def external_files_of(path: Path) -> tuple[Path, ...]:
    """The files of a model's external data, or nothing if the path does not hold a model."""
    try:
        return external_files(_parse(path), path)
    except InputError:
        return ()


def _parse(path: Path) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(read_source(path))
    except DecodeError as error:
        raise InputError(f"{path} is truncated or is not an ONNX model: {error}") from None


def _check(model: onnx.ModelProto, what: str) -> None:
    if not model.graph.output:
        raise InputError(f"{what} is truncated or is not an ONNX model: it has no graph with outputs")
    if model.ir_version >= 3 and not model.opset_import:
        raise InputError(f"{what} is truncated or is not an ONNX model: it names no opset")
    for opsets in map(opsets_of, (model, *model.functions)):
        if (opset := opsets.get("", 1)) > (newest := onnx.defs.onnx_opset_version()):
            raise UnsupportedError(f"{what} uses opset {opset}, and the installed onnx knows only those up to {newest}")
        if opset < 1 or not all(0 <= version < 2**31 for version in opsets.values()):
            raise InputError(f"{what} is not valid: it imports the opsets {opsets}")
    check_limits(model)
    check_names(model)


def _check_dtypes(inputs: Sequence[onnx.ValueInfoProto], examples: Any) -> None:
    examples = (examples,) if kind_of(examples) else examples
    for number, value in enumerate(inputs):
        example = examples[value.name if isinstance(examples, Mapping) else number]
        kind, stated = kind_of(example), DTYPES.get(value.type.tensor_type.elem_type)
        if kind and stated and kind.dtype(example) != dtypes.NAMES[stated]:
            raise InputError(
                f"the example of input {value.name!r} must be {dtypes.NAMES[stated]}, not {kind.dtype(example)}"
            )
