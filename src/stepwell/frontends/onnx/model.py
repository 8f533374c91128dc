"""Import an ONNX model for `stepwell.compile`."""

from pathlib import Path
from typing import Any

import onnx

from stepwell.frontends.model import Model, example_shapes
from stepwell.frontends.onnx.importer import import_graph
from stepwell.options import Options


def import_model(source: Path | onnx.ModelProto, example_inputs: Any, options: Options) -> Model:
    model = onnx.load(source, format="protobuf") if isinstance(source, Path) else source
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    shapes = example_shapes(example_inputs, [value.name for value in inputs])
    return Model(*import_graph(model, inputs, shapes))
