"""Convert the vectors of a kernel that has hundreds of branches before those become blocks, and not after.

Upstream's `convert-vector-to-llvm` also looks for blocks to merge, which among thousands of them takes many minutes.
"""

from torch_mlir import ir

from stepwell.ir.mlir.context import all_operations, run_passes

MANY_BRANCHES = 200


def convert_scf_to_cf(module: ir.Module) -> None:
    if sum(op.name == "scf.if" for op in all_operations(module)) >= MANY_BRANCHES:
        run_passes(module, "convert-vector-to-llvm")
    run_passes(module, "convert-scf-to-cf")


def convert_vector_to_llvm(module: ir.Module) -> None:
    names = [op.name for op in all_operations(module)]
    if names.count("cf.cond_br") < MANY_BRANCHES or any(name.startswith("vector.") for name in names):
        run_passes(module, "convert-vector-to-llvm")
