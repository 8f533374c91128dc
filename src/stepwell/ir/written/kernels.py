"""The form of a kernel that runs as written, and how to run upstream's passes on one such kernel alone.

@written_0(symbols..., first piece, last piece, old values..., inputs..., outputs...) -> outputs

Inputs and outputs keep the types that the source gave them, as tensors or memrefs. Each open dimension is a symbol. The
first outputs start as copies of the old values, as the launch's `in_place` says, so the body reads only those outputs.
"""

from typing import Any

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.function import AS_WRITTEN
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import describe, functions, position

DIALECTS = ("affine", "arith", "bufferization", "index", "linalg", "math", "memref", "scf", "tensor", "ub", "vector")
PARALLEL_LOOPS = ("scf.forall", "scf.parallel", "affine.parallel")
# These end a block, and give their operands to the operation around it.
YIELDS = ("scf.yield", "scf.condition", "affine.yield", "memref.alloca_scope.return")
NAME_PREFIX = "written_"  # a number follows it


def written_kernels(module: ir.Module) -> list[Any]:
    return [func for func in functions(module) if AS_WRITTEN in func.attributes]


def body_of(op: Any) -> Any:
    return op.regions[0].blocks[0]


def operations_in(block: Any) -> list[Any]:
    """The operations of a block, with its terminator last."""
    return [op.operation for op in block.operations]


def producer_of(value: Value) -> Any:
    """The operation that has a value as its result, or None for the argument of a block."""
    return None if isinstance(value, ir.BlockArgument) else value.owner.operation


def defined_by(op: Any) -> list[Value]:
    """The results of an operation, and the arguments of the blocks in its own regions."""
    return [
        *op.results,
        *(argument for region in op.regions for block in region.blocks for argument in block.arguments),
    ]


def ancestors(op: Any) -> list[Any]:
    """The operations whose regions hold an operation, from the innermost outward."""
    return [] if op.parent is None else [op.parent, *ancestors(op.parent)]


def integer_constant(value: Value) -> int | None:
    """The integer that a value always is, or None unless a constant operation makes it."""
    op = producer_of(value)
    number = op.attributes["value"] if op is not None and op.name in ("arith.constant", "index.constant") else None
    return int(number.value) if isinstance(number, ir.IntegerAttr) else None


def is_memref(value: Value) -> bool:
    return isinstance(value.type, ir.MemRefType | ir.UnrankedMemRefType)


def unsupported(op: Any, why: str) -> UnsupportedError:
    return UnsupportedError(f"{position(op.location)}: `{op.operation.name}` {why}")


def run_on_function(func: Any, *passes: str) -> None:
    """Run upstream's passes on one function. Handles to operations inside it are invalid afterwards."""
    manager = PassManager.parse(f"func.func({','.join(passes)})")
    manager.enable_verifier(False)  # each stage is verified once, at its end
    try:
        manager.run(func.operation)
    except ir.MLIRError as error:
        raise UnsupportedError(f"upstream's passes cannot lower this: {describe(error)}") from None
