"""Export a source that is StableHLO already. It keeps its own operations, and only gains its weights."""

from collections.abc import Sequence

from torch_mlir import ir

from stepwell.export.code import constant
from stepwell.ir.loops.function import ARGUMENT, CONSTANTS
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations, entry_function
from stepwell.runtime.arrays import Bytes


def is_stablehlo_alone(module: ir.Module) -> bool:
    dialects = {op.name.partition(".")[0] for op in all_operations(module) if op.name != ARGUMENT}
    return dialects == {"builtin", "func", "stablehlo"} and CONSTANTS not in module.operation.attributes


def embed_weights(module: ir.Module, weights: Sequence[Bytes]) -> None:
    """Put a constant wherever a weight, which is one of the last arguments of `main`, is read."""
    main = entry_function(module)
    body, marks = main.regions[0].blocks[0], argument_attributes(main)
    count = len(body.arguments) - len(weights)
    reads = [(op, op.attributes["number"].value) for op in all_operations(module) if op.name == ARGUMENT]
    for op, number in reads:
        with ir.InsertionPoint(op):
            op.result.replace_all_uses_with(constant(weights[number - count], op.result.type))
        op.erase()
    for data in weights:
        if list((argument := body.arguments[count]).uses):
            with ir.InsertionPoint.at_block_begin(body):
                argument.replace_all_uses_with(constant(data, argument.type))
        body.erase_argument(count)
    types, results = [argument.type for argument in body.arguments], main.attributes["function_type"].value.results
    main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, results))
    main.attributes["arg_attrs"] = build.attribute(marks[:count])
    for name in [name for name in module.operation.attributes if name.startswith("stepwell.")]:
        del module.operation.attributes[name]
