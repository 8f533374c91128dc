"""Divide the operations of `main` between the host, whose linalg gets our schedules, and kernels that run as written.

Neighbours that run as written share a kernel. A parallel loop has one to itself, since the threads divide a whole
kernel between them. Constants, index arithmetic and views belong to no step: each step that uses one gets a copy.
"""

from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from stepwell.ir.loops.function import AS_WRITTEN
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import (
    PARALLEL_LOOPS,
    body_of,
    defined_by,
    is_memref,
    operations_in,
    producer_of,
    unsupported,
)
from stepwell.ir.written.operands import output_numbers, segments
from stepwell.to_linalg.linalg.lowering import dtype_of
from stepwell.to_linalg.linalg.written.memrefs import MAKE_BUFFERS, is_buffer

_WRITTEN_DIALECTS = ("memref.", "vector.", "index.", "bufferization.")
_WRITTEN_CONTROL = (*PARALLEL_LOOPS, "scf.execute_region", "scf.index_switch")
_VIEWS = tuple(
    f"memref.{name}"
    for name in "subview cast reinterpret_cast expand_shape collapse_shape transpose view memory_space_cast".split()
)
_COPIED = (*_VIEWS, "tensor.empty", "tensor.dim", "vector.constant_mask", "vector.create_mask", "vector.broadcast")
_ON_WHOLE_BUFFERS = ("memref.copy", "bufferization.to_tensor", "bufferization.materialize_in_destination")


@dataclass
class Step:
    """One operation of the host, or the operations of one kernel."""

    is_written: bool
    operations: list[Any] = field(default_factory=list)
    needs: dict[Value, None] = field(default_factory=dict)  # what it reads that other steps or the caller made


def runs_as_written(op: Any) -> bool:
    """Whether one operation, apart from those in its regions, has no place in the loop form."""
    if op.name.startswith(_WRITTEN_DIALECTS) or op.name in _WRITTEN_CONTROL or AS_WRITTEN in op.attributes:
        return True
    if op.name == "tensor.extract_slice":  # the host cannot have sizes that change from one iteration to the next
        return any(map(_follows_counter, segments(op)[2]))
    return any(is_memref(value) or isinstance(value.type, ir.VectorType) for value in (*op.operands, *op.results))


def is_copied(op: Any) -> bool:
    """Whether an operation is so cheap that each step which uses it gets a copy."""
    if op.name in _COPIED or (op.name == "memref.dim" and is_buffer(op.operands[0])):
        return True
    if op.name in ("arith.constant", "ub.poison"):
        return not isinstance(op.results[0].type, ir.RankedTensorType)
    is_arithmetic = op.name.startswith(("arith.", "math.")) or op.name in ("affine.apply", "affine.min", "affine.max")
    return is_arithmetic and not any(isinstance(value.type, ir.ShapedType) for value in (*op.operands, *op.results))


def captured_by(op: Any) -> list[Value]:
    """The values from outside that an operation reads, in its regions too."""
    inner = all_operations(op)
    own = {value for part in inner for value in defined_by(part)}
    return list(dict.fromkeys(value for part in inner for value in part.operands if value not in own))


def partition(main: Any) -> list[Step]:
    """The steps in order. The last is the function's return."""
    operations = []
    sources: dict[Value, list[Value]] = {}  # for the result of a copied operation, the values that it comes from
    needs: list[list[Value]] = []
    for op in operations_in(body_of(main)):
        needed = list(dict.fromkeys(source for value in captured_by(op) for source in sources.get(value, [value])))
        if is_copied(op):
            sources.update(dict.fromkeys(op.results, needed))
        else:
            operations.append(op)
            needs.append(needed)
    last_use = {value: number for number, needed in enumerate(needs) for value in needed}

    steps: list[Step] = []
    joined_until = -1  # a vector or a kernel's own memref cannot leave it, so the kernel goes on to their last use
    for number, op in enumerate(operations):
        is_joined = number <= joined_until
        if is_joined and op.name == "func.return":
            raise unsupported(op, "is given a value that cannot leave a kernel")
        is_written = is_joined or not _suits_host(op)
        if not is_joined and not (is_written and steps and _may_share_kernel(steps[-1], op)):
            steps.append(Step(is_written))
        steps[-1].operations.append(op)
        steps[-1].needs.update(dict.fromkeys(needs[number]))
        for result in op.results if is_written else ():
            if dtype_of(result.type) is None:
                joined_until = max(joined_until, last_use.get(result, -1))
    for step in steps:
        own = {result for op in step.operations for result in op.results}
        step.needs = {value: None for value in step.needs if value not in own}
    return steps


def _may_share_kernel(step: Step, op: Any) -> bool:
    return step.is_written and op.name not in PARALLEL_LOOPS and step.operations[-1].name not in PARALLEL_LOOPS


def _suits_host(op: Any) -> bool:
    if op.name in MAKE_BUFFERS:
        return is_buffer(op.results[0])
    if op.name == "bufferization.alloc_tensor":
        return True
    if op.name in _ON_WHOLE_BUFFERS or (op.name.startswith("linalg.") and any(map(is_memref, op.operands))):
        inner = [part for part in all_operations(op) if part.operation != op]
        is_whole = all(is_buffer(value) for value in op.operands if is_memref(value))
        is_plain = AS_WRITTEN not in op.attributes and not any(map(runs_as_written, inner))
        return is_whole and is_plain and not (op.name.startswith("linalg.") and _reads_own_writes(op))
    return not any(map(runs_as_written, all_operations(op)))


def _reads_own_writes(op: Any) -> bool:
    """Whether a linalg operation on memrefs may read, through one operand, what it wrote through another."""
    operands, maps = list(op.operands), get_indexing_maps(op)
    return any(
        maps is None or maps[number] != maps[output] or not maps[output].value.is_permutation or number > output
        for output in output_numbers(op)
        for number, operand in enumerate(operands)
        if number != output and operand == operands[output]
    )


def _follows_counter(value: Value) -> bool:
    """Whether index arithmetic leads from the counter of a loop to a value."""
    values = [value]
    for source in values:
        if (op := producer_of(source)) is None:
            if source.owner.owner.operation.name in ("scf.for", "affine.for") and source.arg_number == 0:
                return True
        elif op.name.startswith(("affine.", "arith.")):
            values += [operand for operand in op.operands if operand not in values]
    return False
