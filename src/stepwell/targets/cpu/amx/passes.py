"""The passes that a processor with AMX has in the place of the usual ones, or beside them."""

from dataclasses import replace

from torch_mlir import ir

from stepwell.ir.mlir.context import all_operations, run_passes
from stepwell.lowering.description import Core
from stepwell.lowering.multipliers.lower_multipliers import lower_multipliers
from stepwell.targets.cpu.amx.fallback import AMX, IN_VECTORS, AmxInVectors, add_twins
from stepwell.targets.cpu.amx.multiplier import store_tiles_directly


def has_tiles(core: Core) -> bool:
    return any(multiplier.name == AMX for multiplier in core.multipliers)


def lower_multipliers_with_tiles(module: ir.Module, core: Core) -> None:
    in_vectors = {m.operands: m for m in core.multipliers if m.name != AMX}
    on_tiles = (multiplier for multiplier in core.multipliers if multiplier.name == AMX)
    twins = (AmxInVectors(IN_VECTORS, m.operands, m.lanes, in_vectors=in_vectors[m.operands]) for m in on_tiles)
    add_twins(module)
    lower_multipliers(module, replace(core, multipliers=(*core.multipliers, *twins)))
    store_tiles_directly(module)


def convert_tiles_to_llvm(module: ir.Module) -> None:
    """Only the conversion of all dialects at once knows the type of a tile, which loops carry."""
    if any(op.name.startswith("x86.amx.") for op in all_operations(module)):
        run_passes(module, "convert-vector-to-llvm{enable-x86=true}", "convert-to-llvm")
