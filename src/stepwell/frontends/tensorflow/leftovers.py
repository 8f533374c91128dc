"""Clear up what XLA leaves in TensorFlow's StableHLO: a few operations of MHLO, and locations inside TensorFlow."""

import functools
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations


def restore_mhlo_operations(module: ir.Module) -> None:
    """Rebuild each operation of MHLO from its types, since bytecode hides its attributes where that dialect is missing.

    TensorFlow leaves only `topk`, which always takes the largest values, and functions of one element, such as `erf`.
    """
    for op in [op for op in all_operations(module) if op.name.startswith("mhlo.")]:
        types = [result.type for result in op.results]
        if op.name == "mhlo.topk":
            attributes = {"k": types[0].shape[-1]}
        elif len(types) == 1 and [operand.type for operand in op.operands] == types and not len(op.regions):
            attributes = {}
        else:
            raise UnsupportedError(f"TensorFlow wrote the operation `{op.name}`, which is not supported")
        with ir.InsertionPoint(op), op.location:
            rebuilt = build.operation(op.name, list(op.operands), types, **attributes)
        for old, new in zip(op.results, rebuilt.results):
            old.replace_all_uses_with(new)
        op.erase()


def keep_node_names(module: ir.Module) -> None:
    """Leave the name of its node as each operation's location. The one source line that XLA gives is TensorFlow's."""
    cleaned = functools.cache(_node_name)
    for op in all_operations(module):
        op.location = cleaned(op.location)
        for argument in (value for region in op.regions for block in region.blocks for value in block.arguments):
            argument.set_location(cleaned(argument.location))


def _node_name(location: Any) -> Any:
    if isinstance(location, ir.FusedLoc):
        return ir.Location.fused([_node_name(part) for part in location.locations])
    if isinstance(location, ir.NameLoc):
        name = location.name_str.replace("StatefulPartitionedCall/", "").replace("PartitionedCall/", "")
        return ir.Location.name(name, _node_name(location.child_loc))
    is_internal = isinstance(location, ir.FileLineColLoc) and "/tensorflow/python/" in location.filename
    return ir.Location.unknown() if is_internal else location
