"""Keep a vector in registers while a loop updates it, wherever that leaves the results as they are.

scf.for { %t = read %c; write (contract %a, %b, %t), %c }       %t = read %c; scf.for iter_args(%t) { contract }; write

Upstream's hoisting takes each write to store its whole vector in every iteration, and two memrefs to be two buffers.
It leaves an array alone in a loop that has an unknown use of it, so such a use pins each array that breaks those rules.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import ancestors, defined_by, is_memref, run_on_function
from stepwell.ir.written.operands import TRANSFERS, segments
from stepwell.ir.written.scripts import run_sequence

_PIN = "written.pin"  # exists only while upstream hoists, so no stage ever holds it
_ACCUMULATORS = {"vector.contract": 2, "vector.outerproduct": 2, "vector.multi_reduction": 1}  # by operand number


def hoist_from_tensors(func: Any) -> None:
    with _pinned(func):
        run_on_function(func, "loop-invariant-code-motion", "loop-invariant-subset-hoisting")


def hoist_from_memrefs(func: Any) -> None:
    if any(map(_chooses_memref, all_operations(func))):
        return
    with _pinned(func):
        run_sequence(func, "%_ = transform.structured.hoist_redundant_vector_transfers %root : (!op) -> !op")


def _chooses_memref(op: Any) -> bool:
    """Whether an operation gives a memref that may be any of several buffers, as a select, a branch or a loop does."""
    is_choice = op.name == "arith.select" or (len(op.regions) and op.name != "func.func")
    return bool(is_choice) and any(map(is_memref, defined_by(op)))


@contextmanager
def _pinned(func: Any) -> Iterator[None]:
    for op, array in dict.fromkeys(_pins(func)):
        with ir.InsertionPoint(op), op.location:
            build.operation(_PIN, [array])
    yield
    for op in all_operations(func):
        if op.name == _PIN:
            op.erase()


def _pins(func: Any) -> Iterator[tuple[Any, Value]]:
    """Each operation that needs a pin before it, with the array that the loops around it must leave in memory."""
    transfers = [op for op in all_operations(func) if op.name in TRANSFERS]
    harmless = {op for read in transfers if (write := _write_back(read)) for op in (read, write)}
    for op in transfers:
        array = op.operands[TRANSFERS[op.name]]
        writes = [use.owner.operation for use in array.uses if use.owner.operation.name == "vector.transfer_write"]
        if writes and _may_skip_lanes(op) and op not in harmless:
            yield op, array
        if op.name == "vector.transfer_read" and is_memref(array):
            # A write in a branch or a loop that the read is outside of may not run once for each read.
            around_read = ancestors(op)
            for write in writes:
                if around_write := [outer for outer in ancestors(write) if outer not in around_read]:
                    yield around_write[-1], array


def _may_skip_lanes(transfer: Any) -> bool:
    return bool(segments(transfer)[-1]) or not all(flag.value for flag in transfer.attributes["in_bounds"])


def _write_back(read: Any) -> Any:
    """The write that puts each lane of a read back in its place, updated with no look at the other lanes, or None.

    It then does not matter what the lanes that both skip hold.
    """
    if read.name != "vector.transfer_read":
        return None
    value = read.result
    while len(users := {use.owner.operation for use in value.uses}) == 1:
        (user,) = users
        if user.name == "vector.transfer_write":
            return user if _lanes_moved(user) == _lanes_moved(read) else None
        is_elementwise = user.name.startswith(("arith.", "math.", "vector.fma")) and len(user.results) == 1
        if not is_elementwise and [use.operand_number for use in value.uses] != [_ACCUMULATORS.get(user.name)]:
            return None
        value = (user.parent if user.parent.name == "vector.mask" else user).results[0]
    return None


def _lanes_moved(transfer: Any) -> list[Any]:
    """What decides the elements that a transfer moves: its array, indices, mask, permutation and tests of bounds."""
    groups, attributes = segments(transfer)[TRANSFERS[transfer.name] :], transfer.attributes
    return [*groups[:2], groups[-1], attributes["permutation_map"], attributes["in_bounds"]]
