"""Import a TensorFlow function, a Keras model or a SavedModel for `stepwell.compile`."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from stepwell.errors import InputError
from stepwell.frontends.model import Model
from stepwell.frontends.tensorflow.arguments import Argument, describe_nest
from stepwell.frontends.tensorflow.calls import call_of
from stepwell.frontends.tensorflow.importer import import_traced
from stepwell.frontends.tensorflow.loading import load
from stepwell.frontends.tensorflow.tracing import trace
from stepwell.options import Options
from stepwell.runtime.signature import Signature
from stepwell.runtime.structure import Constant, Part, Tree


def import_model(source: Any, example_inputs: Any, options: Options) -> Model:
    if options.dynamic_shapes is not None:
        raise InputError("`dynamic_shapes` is for PyTorch: a TensorFlow model is compiled for its examples' sizes")
    source = load(source) if isinstance(source, Path) else source  # a signature does not keep its variables alive
    call = call_of(source, example_inputs)
    arguments = {name: Argument(name, example) for name, example in call.examples.items()}
    inputs = dict(item for argument in arguments.values() for item in argument.inputs)

    def flat(*tensors: Any) -> Any:
        rest = iter(tensors)
        return call.run({name: argument.filled(rest) for name, argument in arguments.items()})

    traced = trace(flat, list(inputs.values()))
    imported = import_traced(traced, list(inputs))
    signature = _signature(arguments, traced.outputs, len(imported.state))
    return Model(imported.bytecode, imported.weights, imported.state, signature)


def _signature(arguments: dict[str, Argument], structure: Any, variables: int) -> Signature:
    """The signature of a traced function, whose last inputs and outputs are the `variables` that it assigns."""
    numbers, tensors = itertools.count(), itertools.count()
    parameters: dict[str, Part] = {
        name: Tree(argument.plain(numbers), argument.arrays) for name, argument in arguments.items()
    }
    count, leaves = next(numbers), tf.nest.flatten(structure)
    results = describe_nest(structure, (Constant(None) if leaf is None else next(tensors) for leaf in leaves))

    def assemble(outputs: list[Any], sizes: Sequence[int]) -> Any:
        rest = iter(outputs if count else (tf.convert_to_tensor(output) for output in outputs))
        return tf.nest.pack_sequence_as(structure, [None if leaf is None else next(rest) for leaf in leaves])

    return Signature(parameters, results, updated=tuple(range(count, count + variables)), assemble=assemble)
