"""Import a JAX function or a `jax.export.Exported` for `stepwell.compile`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from stepwell.errors import CompileError, InputError, StepwellError, UnsupportedError
from stepwell.frontends.jax.arguments import Call, children, is_key, stored_spec
from stepwell.frontends.jax.importer import import_exported
from stepwell.frontends.model import Model
from stepwell.options import Options
from stepwell.runtime.signature import Signature
from stepwell.runtime.structure import Constant, describe


def import_model(source: Any, example_inputs: Any, options: Options) -> Model:
    if options.dynamic_shapes is not None:
        raise InputError(
            "`dynamic_shapes` is for PyTorch: for JAX, give a jax.ShapeDtypeStruct with a jax.export.symbolic_shape"
        )
    is_exported = isinstance(source, jax.export.Exported)
    call = Call.of_exported(source, example_inputs) if is_exported else Call.of_function(source, example_inputs)
    exported = _export(call)
    bytecode, weights = import_exported(exported, [(name, stored_spec(spec).shape) for name, spec in call.inputs])
    assemble = _assembler(exported.out_tree, exported.out_avals, has_inputs=bool(call.inputs))
    numbers = itertools.count()
    results = describe(
        jax.tree.unflatten(exported.out_tree, exported.out_avals),
        children,
        lambda value, path: Constant(None) if value is None else next(numbers),
    )
    return Model(bytecode, weights, signature=Signature(call.parameters, results, assemble=assemble))


def _export(call: Call) -> jax.export.Exported:
    traced = jax.jit(lambda *arrays: call.run(arrays), keep_unused=True)
    try:
        exported = jax.export.export(traced, platforms=["cpu"])(*(spec for _, spec in call.inputs))
    except StepwellError:
        raise
    except NotImplementedError as error:
        raise UnsupportedError(f"JAX cannot export the function: {error}") from error
    except Exception as error:
        raise CompileError(f"JAX could not trace the function: {type(error).__name__}: {error}") from error
    if exported.ordered_effects or exported.nr_devices != 1:
        raise UnsupportedError("a function with ordered effects, or for several devices, is not supported")
    return exported


def _assembler(tree: Any, avals: Sequence[Any], has_inputs: bool) -> Callable[[list[Any], Sequence[int]], Any]:
    def leaf(output: Any, aval: Any) -> Any:
        output = output if has_inputs else jax.numpy.asarray(output)
        if is_key(aval):
            return jax.random.wrap_key_data(jax.numpy.asarray(output), dtype=aval.dtype)
        if aval.dtype == jax.dtypes.float0:  # the gradient of an integer
            return np.zeros(output.shape, aval.dtype)
        return output

    return lambda outputs, sizes: tree.unflatten(map(leaf, outputs, avals))
