"""Say how each kind of TensorFlow source is called: by which names, and with what."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepwell.errors import InputError
from stepwell.frontends.model import fitting_arguments
from stepwell.frontends.tensorflow.arguments import is_tensor

_SERVING = "serving_default"


@dataclass(frozen=True)
class Call:
    examples: dict[str, Any]  # by argument, in order
    run: Callable[[dict[str, Any]], Any]


def call_of(source: Any, examples: Any) -> Call:
    if is_tensor(examples):
        examples = (examples,)
    if not isinstance(examples, tuple | list | Mapping | None):
        raise InputError(f"example_inputs must be a tuple or a mapping by name, not {type(examples).__name__}")
    if isinstance(source, getattr(sys.modules.get("keras"), "Layer", ())):
        return _keras(source, examples)
    if isinstance(source, tf.types.experimental.ConcreteFunction):
        return _concrete(source, examples)
    if signatures := getattr(source, "signatures", None):
        if _SERVING not in signatures and len(signatures) > 1:
            raise InputError(
                f"the SavedModel has no {_SERVING!r} signature: load it, and compile one of its `signatures` "
                f"({', '.join(signatures)})"
            )
        return _concrete(signatures[_SERVING if _SERVING in signatures else next(iter(signatures))], examples)
    if not callable(source):
        raise InputError(f"cannot compile a {type(source).__name__}: it has no signature, and cannot be called")
    function = source.__call__ if isinstance(source, tf.Module | tf.__internal__.tracking.AutoTrackable) else source
    if not isinstance(function, tf.types.experimental.PolymorphicFunction):
        function = tf.function(function)
    if examples is None and function.input_signature is None:
        raise InputError("a function without an input_signature needs example_inputs")
    return _bound(function, inspect.signature(function), function.input_signature if examples is None else examples)


def _bound(function: Callable[..., Any], signature: inspect.Signature, examples: Any) -> Call:
    args, kwargs = fitting_arguments(signature, examples)
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(args)]
    names += [f"input_{number}" for number in range(len(names), len(args))]
    named = {name: kwargs[name] for name in (*signature.parameters, *kwargs) if name in kwargs}
    return Call(
        dict(zip(names, args)) | named,
        lambda values: function(*(values[name] for name in names), **{name: values[name] for name in named}),
    )


def _in_place_of(stated: dict[str, Any], examples: Any) -> dict[str, Any]:
    """The arguments that a source states, with the user's examples in their place.

    An argument that holds no tensor needs no example.
    """
    if examples is None:
        return stated
    given = dict(examples) if isinstance(examples, Mapping) else dict(zip(stated, examples))
    needed = {name for name, value in stated.items() if any(map(is_tensor, tf.nest.flatten(value)))}
    if len(given) != len(examples) or not needed <= given.keys() <= stated.keys():
        listed = ", ".join(map(str, examples)) if isinstance(examples, Mapping) else f"{len(examples)} of them"
        raise InputError(f"example_inputs must be the model's inputs ({', '.join(stated)}), not {listed}")
    return stated | given


def _concrete(function: Any, examples: Any) -> Call:
    args, kwargs = function.structured_input_signature or (
        [tf.TensorSpec(x.shape, x.dtype) for x in _taken(function)],
        {},
    )
    names = list(function.function_type.parameters)[: len(args)]
    return Call(
        _in_place_of(dict(zip(names, args)) | kwargs, examples),
        lambda values: function(*(values[name] for name in names), **{name: values[name] for name in kwargs}),
    )


def _taken(function: Any) -> list[Any]:
    return list(function.inputs[: len(function.inputs) - len(function.captured_inputs)])


def _keras(model: Any, examples: Any) -> Call:
    """Say how a Keras model is called.

    A model that states its inputs takes them one by one, unless the example is the list or dict of them all.
    """
    if not model.built:
        raise InputError(f"the Keras model {model.name!r} has no weights yet: build it, or call it once")
    traced = tf.function(model)

    def infer(*args: Any, **kwargs: Any) -> Any:
        return traced(*args, **{"training": False, **kwargs})

    inputs = getattr(model, "inputs", None)
    is_whole = isinstance(examples, tuple | list) and len(examples) == 1 and tf.nest.is_nested(examples[0])
    if not inputs or is_whole:
        if examples is None:
            raise InputError(f"the Keras model {model.name!r} does not state its inputs: pass example_inputs")
        return _bound(infer, inspect.signature(model.call), examples)
    structure = inputs[0] if isinstance(model, sys.modules["keras"].Sequential) and len(inputs) == 1 else model.input
    leaves = tf.nest.flatten(structure)
    is_by_key = isinstance(structure, Mapping) and not any(map(tf.nest.is_nested, structure.values()))
    names = sorted(structure) if is_by_key else [leaf.name for leaf in leaves]
    specs = {name: tf.TensorSpec(leaf.shape, leaf.dtype) for name, leaf in zip(names, leaves)}
    return Call(
        _in_place_of({name: specs[name] for name in (structure if is_by_key else names)}, examples),
        lambda values: infer(tf.nest.pack_sequence_as(structure, [values[name] for name in names])),
    )
