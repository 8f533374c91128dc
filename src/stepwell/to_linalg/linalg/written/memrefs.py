"""Follow memrefs from the buffers that `main` holds to the operations that write them."""

from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir.build import Value
from stepwell.ir.written.kernels import YIELDS, defined_by, is_memref, producer_of
from stepwell.ir.written.operands import output_numbers
from stepwell.to_linalg.linalg.lowering import dtype_of

MAKE_BUFFERS = ("memref.alloc", "memref.alloca", "memref.get_global", "bufferization.to_buffer")
_ONLY_READ = (
    *("memref.load", "memref.dim", "memref.rank", "memref.prefetch", "affine.load", "affine.vector_load"),
    *("affine.prefetch", "vector.load", "vector.maskedload", "vector.expandload", "vector.gather"),
    "vector.transfer_read",
)


def as_tensor_type(type: Any) -> Any:
    """The tensor type with the shape and elements of a memref type. Any other type stays as it is."""
    return ir.RankedTensorType.get(type.shape, type.element_type) if isinstance(type, ir.MemRefType) else type


def is_buffer(value: Value) -> bool:
    """Whether a value in `main`'s own block is a whole buffer of numbers, which the host can hold as a tensor."""
    if not isinstance(value.type, ir.MemRefType) or dtype_of(value.type.element_type) is None:
        return False
    op = producer_of(value)
    if op is not None and op.name.startswith("memref.alloc"):
        return bool(value.type == ir.MemRefType.get(value.type.shape, value.type.element_type))
    return op is None or op.name in MAKE_BUFFERS


def is_written(buffer: Value) -> bool:
    """Whether any operation may write to a memref, or to a view of it."""
    views = [buffer]
    for view in views:
        for use in view.uses:
            op = use.owner.operation
            # Any memref that an operation makes may be a view of its operand.
            aliases = list(filter(is_memref, defined_by(op.parent if op.name in YIELDS else op)))
            views += [alias for alias in aliases if alias not in views]
            if not aliases and _writes(op, use.operand_number):
                return True
    return False


def _writes(op: Any, operand: int) -> bool:
    if op.name.startswith("linalg."):
        return operand in output_numbers(op)
    if op.name == "bufferization.to_tensor":
        return "writable" in op.attributes
    return op.name not in _ONLY_READ and (op.name, operand) != ("memref.copy", 0)
