"""Turn TensorFlow's StableHLO into the `input` stage: what it captures becomes state or weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.frontends.tensorflow.leftovers import keep_node_names, restore_mhlo_operations
from stepwell.frontends.tensorflow.tracing import Traced
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import building, entry_function, to_bytecode
from stepwell.runtime.arrays import Bytes
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.entry import NAME
from stepwell.to_linalg.stablehlo.attributes import tensor_type

_ALIASES = "mhlo.input_output_alias"  # says which result is the new value of which variable


@dataclass(frozen=True)
class Imported:
    bytecode: bytes
    weights: list[Bytes]
    state: list[Bytes]


def import_traced(traced: Traced, names: Sequence[str]) -> Imported:
    with building():
        try:
            module = ir.Module.parse(traced.bytecode)
        except ir.MLIRError as error:
            raise UnsupportedError(f"TensorFlow wrote StableHLO that is not supported: {error}") from None
        restore_mhlo_operations(module)
        keep_node_names(module)
        main = entry_function(module)
        body, results = main.regions[0].blocks[0], main.attributes["function_type"].value.results
        arguments, state = list(body.arguments), _assigned(module)
        outputs = sum(leaf is not None for leaf in tf.nest.flatten(traced.outputs))
        if len(arguments) != len(names) + len(traced.captures) or len(results) != outputs + len(state):
            raise UnsupportedError("TensorFlow compiled in a tensor that the model takes, captures or assigns")
        data = {n: _bytes(x, arguments[n].type) for n, x in enumerate(traced.captures, len(names))}
        weights = [number for number in data if number not in state]
        for number in (*state, *weights):
            arguments[number].replace_all_uses_with(body.add_argument(arguments[number].type, main.location))
        for _ in data:
            body.erase_argument(len(names))
        types = [argument.type for argument in body.arguments]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, results))
        marks = [*({NAME: name} for name in names), *({} for _ in state)]
        main.attributes["arg_attrs"] = build.attribute(marks + [{"stepwell.weight": ir.UnitAttr.get()}] * len(weights))
        del module.operation.attributes[_ALIASES]
        return Imported(to_bytecode(module), [data[n] for n in weights], [data[n] for n in state])


def _assigned(module: ir.Module) -> list[int]:
    """The arguments that are given new values, in the order of those among the results."""
    aliases = sorted(module.operation.attributes[_ALIASES], key=lambda alias: list(alias["output_index"]))
    return [alias["alias"]["parameter_number"].value for alias in aliases]


def _bytes(capture: Any, type: Any) -> Bytes:
    dtype = dtypes.NAMES[tensor_type(type, "a variable")[1]]
    value = tf.raw_ops.ReadVariableOp(resource=capture, dtype=dtype) if capture.dtype == tf.resource else capture
    return np.ascontiguousarray(value.numpy()).reshape(-1).view(np.uint8)
