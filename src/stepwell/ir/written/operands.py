"""Which operands of upstream's operations are written, and which hold the places that an operation reads."""

import itertools
from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir.build import Value

PACKING = ("linalg.pack", "linalg.unpack")
TRANSFERS = {"vector.transfer_read": 0, "vector.transfer_write": 1}  # with the number of the operand that is the array
_LOOPS = ("scf.for", "scf.forall", "affine.for")
# For each of these operations, the number of the operand that its result is a new value of.
_UPDATED_OPERAND = {
    "tensor.insert": 1,
    "tensor.insert_slice": 1,
    "vector.transfer_write": 1,
    "vector.scatter": 0,
    "bufferization.materialize_in_destination": 1,
}


def segments(op: Any) -> list[list[Value]]:
    """The operands of an operation, in the groups that its `operandSegmentSizes` gives."""
    operands = iter(op.operands)
    return [list(itertools.islice(operands, count)) for count in op.attributes["operandSegmentSizes"]]


def output_numbers(op: Any) -> range:
    """The numbers of the operands that a linalg operation writes to."""
    count = len(op.operands)
    if op.name in PACKING:
        return range(1, 2)
    if "operandSegmentSizes" in op.attributes:
        return range(op.attributes["operandSegmentSizes"][0], count)
    return range(count // 2 if op.name == "linalg.reduce" else count - 1, count)


def destination_of(value: Value) -> tuple[Any, int] | None:
    """The operation and the operand's number from which a result, or a value that a loop carries, starts.

    It is None for a value that does not update an earlier one.
    """
    if isinstance(value, ir.BlockArgument):
        loop = value.owner.owner.operation
        from_end = len(value.owner.arguments) - value.arg_number
        is_carried = loop.name in _LOOPS and from_end <= len(loop.results)
        return (loop, len(loop.operands) - from_end) if is_carried else None
    op, number = value.owner.operation, ir.OpResult(value).result_number
    if op.name in _LOOPS:
        return op, len(op.operands) - len(op.results) + number
    if op.name == "vector.mask":
        *_, end = op.regions[0].blocks[0].operations
        return destination_of(end.operands[number])
    if op.name.startswith("linalg.") and isinstance(value.type, ir.RankedTensorType):
        return op, output_numbers(op)[number]
    return (op, _UPDATED_OPERAND[op.name]) if op.name in _UPDATED_OPERAND else None
