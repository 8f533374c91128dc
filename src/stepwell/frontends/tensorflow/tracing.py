"""Have TensorFlow trace a function and write it as StableHLO. Nothing is run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from stepwell.errors import CompileError, StepwellError, UnsupportedError
from stepwell.to_linalg.builder.evaluate import MOST_ITERATIONS


@dataclass(frozen=True)
class Traced:
    """A function as StableHLO, with what it captures and how its results are nested.

    `main` takes the inputs and then the captures. It returns the outputs, and then the variables that it assigns.
    """

    bytecode: bytes  # not text, in which the few operations that are left in MHLO have a syntax that we cannot parse
    captures: list[Any]  # tensors, and the handles of variables
    outputs: Any  # the structure of the result, with a spec for each tensor


def trace(function: Callable[..., Any], specs: Sequence[Any]) -> Traced:
    try:
        concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    except StepwellError:
        raise
    except Exception as error:
        raise CompileError(f"TensorFlow could not trace the model: {type(error).__name__}: {error}") from error
    outputs = tf.nest.map_structure(_output_spec, concrete.structured_outputs)

    def with_constants(*inputs: Any) -> list[Any]:
        """Call the function with its small captures as constants, since XLA must see a value that decides a shape."""
        captures = [tf.constant(x.numpy()) if _is_small(x) else x for x in concrete.captured_inputs]
        return [x for x in tf.nest.flatten(concrete._call_flat(list(inputs), captures)) if x is not None]

    compiled = tf.function(with_constants, autograph=False, jit_compile=True)
    try:
        bytecode = compiled.experimental_get_compiler_ir(*specs)(stage="stablehlo_serialized")
    except (ValueError, tf.errors.OpError) as error:
        raise UnsupportedError(f"TensorFlow cannot lower the model to StableHLO: {_cause(str(error))}") from None
    return Traced(bytecode, compiled.get_concrete_function(*specs).captured_inputs, outputs)


def _output_spec(output: Any) -> Any:
    if output is not None and not isinstance(output, tf.Tensor):
        raise UnsupportedError(f"the model returns a {type(output).__name__}; only dense tensors are supported")
    return None if output is None else tf.TensorSpec(output.shape, output.dtype)


def _is_small(capture: Any) -> bool:
    return bool(capture.dtype != tf.resource and capture.shape.num_elements() <= MOST_ITERATIONS)


def _cause(message: str) -> str:
    """The cause in one of TensorFlow's error messages, without the advice on debugging TensorFlow itself."""
    return message.removeprefix("Failed getting HLO text: '").partition("tf2xla conversion failed")[0].strip()
