"""Reading, matching and rewriting operations."""

from stepwell.ir.analysis.algebra import same_function
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.epilogue import Step, steps_of
from stepwell.ir.loops.function import Function, Generic
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.loops.sizes import Sizes
from stepwell.ir.mlir.context import all_operations, name_of
from stepwell.ir.mlir.conversion import Rewrite, convert

__all__ = [
    "Contraction",
    "Function",
    "Generic",
    "Rewrite",
    "Sizes",
    "Step",
    "all_operations",
    "convert",
    "kernels",
    "name_of",
    "read",
    "same_function",
    "steps_of",
]
