"""Carry an exported module from JAX's build of MLIR to ours, with its large constants taken out as weights."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir as jax_ir
from jax.interpreters import mlir
from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.function import ARGUMENT
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import building, entry_function, to_bytecode
from stepwell.runtime.arrays import Bytes
from stepwell.to_linalg.builder.entry import DIMS, NAME
from stepwell.to_linalg.builder.evaluate import MOST_ITERATIONS


def import_exported(
    exported: jax.export.Exported, inputs: Sequence[tuple[str, Sequence[Any]]]
) -> tuple[bytes, list[Bytes]]:
    """Return the module's bytecode and its weights. `inputs` has the name and the shape of each input."""
    with mlir.make_ir_context() as context, jax_ir.Location.unknown():
        context.allow_unregistered_dialects = True
        theirs = exported.mlir_module(serialized=False)
        weights = _take_weights(theirs, len(inputs))
        # Generic syntax, since we lack the dialect of its sharding annotations.
        text = theirs.operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    with building():
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            raise UnsupportedError(f"JAX wrote StableHLO that is not supported: {error}") from None
        main = entry_function(module)
        body, results = main.regions[0].blocks[0], main.attributes["function_type"].value.results
        for type, _ in weights:
            body.add_argument(ir.Type.parse(type), main.location)
        main.attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get([a.type for a in body.arguments], results)
        )
        marks = [{NAME: name, DIMS: [str(s) for s in shape if jax.export.is_symbolic_dim(s)]} for name, shape in inputs]
        main.attributes["arg_attrs"] = build.attribute(marks + [{"stepwell.weight": ir.UnitAttr.get()}] * len(weights))
        return to_bytecode(module), [data for _, data in weights]


def _take_weights(module: Any, first: int) -> list[tuple[str, Bytes]]:
    """Replace large constants by arguments, numbered from `first`. Return the type and the bytes of each."""
    constants: list[Any] = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.constant" and _is_weight(op):
            constants.append(op)
        return jax_ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    numbers: dict[Any, int] = {}
    for op in constants:
        number = numbers.setdefault(op.attributes["value"], first + len(numbers))
        marks: dict[str, Any] = {"number": jax_ir.IntegerAttr.get(jax_ir.IntegerType.get_signless(64), number)}
        argument = jax_ir.Operation.create(ARGUMENT, [op.result.type], [], marks, ip=jax_ir.InsertionPoint(op))
        op.result.replace_all_uses_with(argument.result)
        op.erase()
    return [(str(value.type), np.array(value).reshape(-1).view(np.uint8)) for value in numbers]


def _is_weight(constant: Any) -> bool:
    """Whether a constant is taken out as a weight.

    A small one stays, since it may decide a shape. So does one of a type that NumPy lacks, which has no buffer.
    """
    type = constant.result.type
    has_buffer = re.fullmatch(r"u?i(1|8|16|32|64)|f(16|32|64)", str(type.element_type))
    return bool(has_buffer) and math.prod(type.shape) > MOST_ITERATIONS and not constant.attributes["value"].is_splat
