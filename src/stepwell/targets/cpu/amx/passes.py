"""The passes that a processor with AMX has in the place of the usual ones, or beside them."""

from dataclasses import replace
from typing import Any

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir.context import all_operations, name_of, run_passes
from stepwell.lowering.description import Core
from stepwell.lowering.multipliers.contracts import contract_words
from stepwell.lowering.multipliers.lower_multipliers import lower_multipliers
from stepwell.targets.cpu.amx.fallback import AMX, IN_VECTORS, AmxInVectors, add_twins, amx_contracts
from stepwell.targets.cpu.amx.multiplier import MOST_ROWS, store_tiles_directly


def has_amx(core: Core) -> bool:
    return any(multiplier.name == AMX for multiplier in core.multipliers)


def lower_multipliers_with_amx(module: ir.Module, core: Core) -> None:
    in_vectors = {m.operands: m for m in core.multipliers if m.name != AMX}
    on_tiles = (multiplier for multiplier in core.multipliers if multiplier.name == AMX)
    twins = (AmxInVectors(IN_VECTORS, m.operands, m.lanes, in_vectors=in_vectors[m.operands]) for m in on_tiles)
    for func in kernels(module):
        _check_shapes(func)
    add_twins(module)
    lower_multipliers(module, replace(core, multipliers=(*core.multipliers, *twins)))
    store_tiles_directly(module)


def _check_shapes(func: Any) -> None:
    """Refuse what the unit's eight tiles cannot hold, which only an edited dump asks for."""
    shapes = {(*op.result.type.shape[:2], contract_words(op)) for op in amx_contracts(func)}
    fits = all(rows <= MOST_ROWS * (2 - rows % 2) and vectors <= 2 for rows, vectors, _ in shapes)
    if not fits or len({(rows, words) for rows, _, words in shapes}) > 1:
        raise InputError(
            f"kernel {name_of(func)}: with the multiplier {AMX!r}, all of a kernel's tiles must have the same rows and "
            f"depth, in at most two equal strips of {MOST_ROWS} rows, and at most two vectors of columns"
        )


def convert_amx_to_llvm(module: ir.Module) -> None:
    """Only the conversion of all dialects at once knows the type of a tile, which loops carry."""
    if any(op.name.startswith("x86.amx.") for op in all_operations(module)):
        run_passes(module, "convert-vector-to-llvm{enable-x86=true}", "convert-to-llvm")
