"""Reading, matching and rewriting operations."""

from stepwell.ir.algebra import same_function
from stepwell.ir.context import all_operations
from stepwell.ir.contraction import Contraction
from stepwell.ir.conversion import Rewrite, convert
from stepwell.ir.epilogue import Step, steps_of
from stepwell.ir.function import Function, Generic
from stepwell.ir.reader import read
from stepwell.ir.rewriting import kernels
from stepwell.ir.sizes import Sizes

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
    "read",
    "same_function",
    "steps_of",
]
