"""Give a bufferized kernel that runs as written what `take-scratch` needs: outputs in place, and bounded buffers."""

from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.sizes import Sizes, output_arguments
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.indices import IndexAnalysis
from stepwell.ir.written.kernels import YIELDS, ancestors, body_of, is_memref, operations_in, unsupported

OWNS_BUFFERS = "stepwell.owns_buffers"  # on a loop that carried tensors, whose buffers it may therefore overwrite
_LOOPS = ("scf.for", "scf.while", "affine.for")


def write_outputs_in_place(func: Any) -> None:
    """Copy each result that bufferization left elsewhere to its output, and make every buffer a `memref.alloc`."""
    outputs, end = output_arguments(func), operations_in(body_of(func))[-1]
    # Backwards, since a later result may still lie in an earlier output that is updated in place.
    for number, (result, output) in reversed(list(enumerate(zip(end.operands, outputs)))):
        if result != output:
            with ir.InsertionPoint(end), end.location:
                build.operation("memref.copy", [result, output])
            end.operands[number] = output
    for op in all_operations(func):
        if op.name == "memref.dealloc":
            op.erase()
        elif OWNS_BUFFERS in op.attributes:
            _carry_in_place(op, IndexAnalysis(Sizes(func).of_argument))
        elif op.name == "memref.alloca":  # the threads' stacks are small
            with ir.InsertionPoint(op), op.location:
                sizes = op.attributes["operandSegmentSizes"]
                buffer = build.value("memref.alloc", op.operands, op.result.type, operandSegmentSizes=sizes)
            op.result.replace_all_uses_with(buffer)
            op.erase()


def _carry_in_place(loop: Any, analysis: IndexAnalysis) -> None:
    """Where bufferization made an iteration pass on a new buffer, copy that back into the one which it was given."""
    body = body_of(loop)
    end = operations_in(body)[-1]
    for number, (passed, carried) in enumerate(zip(end.operands, list(body.arguments)[1:])):
        if not is_memref(carried) or passed == carried:
            continue
        if None not in (shape := analysis.shape(carried)) and shape == analysis.shape(passed):
            with ir.InsertionPoint(end), end.location:
                build.operation("memref.copy", [passed, carried])
            end.operands[number] = carried


def most_bytes(func: Any, allocation: Any) -> Size:
    """The size of the largest buffer that a `memref.alloc` makes, in terms of the kernel's symbols."""
    buffer, analysis = allocation.result, IndexAnalysis(Sizes(func).of_argument)
    if buffer.type.affine_map != ir.AffineMap.get_identity(buffer.type.rank):
        raise unsupported(allocation, "has a layout, which is not supported: make a view of a plain buffer")
    if _outlives_iteration(buffer):
        raise unsupported(allocation, "makes a buffer that a loop passes on: allocate it before the loop")
    bounds = [None if size is None else analysis.bound(size) for size in analysis.shape(buffer)]
    if None in bounds:
        raise unsupported(allocation, "has a size that depends on data, in a loop or a branch: allocate it outside")
    count = poly.product(poly.maximum(bound, 0) for bound in bounds if bound is not None)
    return count * _byte_width(allocation, buffer.type.element_type)


def _byte_width(allocation: Any, type: Any) -> int:
    """LLVM rounds the size of a number or of a vector's last dimension up to a power of two."""
    *rows, lanes = [1, 1, *type.shape] if isinstance(type, ir.VectorType) else [1]
    element = type.element_type if isinstance(type, ir.VectorType) else type
    if not isinstance(element, ir.IntegerType | ir.FloatType | ir.IndexType):
        raise unsupported(allocation, f"holds elements of type {element}, which is not supported")
    row_bytes = -(-lanes * getattr(element, "width", 64) // 8)
    return int(poly.estimate(poly.product(rows)) << (row_bytes - 1).bit_length())


def _outlives_iteration(buffer: Value) -> bool:
    """Whether a buffer is still in use when its loop makes the next, which would lie in the same scratch."""
    loops = [op for op in ancestors(buffer.owner.operation) if op.name in _LOOPS]
    views = [buffer]
    for view in views:
        for user in (use.owner.operation for use in view.uses):
            if user.name in YIELDS and user.parent in loops:
                return True
            results = (user.parent if user.name in YIELDS else user).results
            views += [result for result in results if is_memref(result) and result not in views]
    return False
