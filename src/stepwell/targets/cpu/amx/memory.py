"""Find where the rows of a tile lie in memory, since AMX reads and writes nothing else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import element_type, maker_of

ROW_ELEMENTS = 16  # of 32 bits each


class Rows(NamedTuple):
    """Rows that lie `stride` elements apart in a flat memref, from the index `start`."""

    memref: Value
    start: Value
    stride: int

    def offset(self, row: Value | int, column: Value | None = None) -> Value:
        if isinstance(row, int):
            moved = build.constant(row * self.stride, "index")
        else:
            moved = build.value("arith.muli", [row, build.constant(self.stride, "index")], "index")
        start = self.start if column is None else build.value("arith.addi", [self.start, column], "index")
        return build.value("arith.addi", [start, moved], "index")

    def load(self, row: Value | int) -> Value:
        type = f"vector<{ROW_ELEMENTS}x{self.memref.type.element_type}>"
        return build.value("vector.load", [self.memref, self.offset(row)], type)

    def store(self, row: int, vector: Value) -> None:
        build.operation("vector.store", [vector, self.memref, self.offset(row)])


def in_buffer(memref: Value) -> Rows:
    return Rows(memref, build.constant(0, "index"), ROW_ELEMENTS)


def new_buffer(rows: int, element: str) -> Value:
    """Room for a tile on the stack of the kernel that is being written."""
    func = ir.InsertionPoint.current.block.owner.operation
    while func.name != "func.func":
        func = func.parent
    with ir.InsertionPoint.at_block_begin(func.regions[0].blocks[0]):
        type = f"memref<{rows * ROW_ELEMENTS}x{element}>"
        return build.value("memref.alloca", [], type, alignment=64, operandSegmentSizes=build.segments(0, 0))


def rows_of(vectors: Sequence[Value]) -> Rows:
    """Where some vectors were read from. If that was not at equal distances, they are first copied to the stack."""
    reads = [vector.owner for vector in vectors if maker_of(vector) == "vector.transfer_read"]
    if len(reads) == len(vectors) and (rows := evenly_spaced(reads, memref_operand=0)):
        return rows
    return copied(vectors)


def copied(vectors: Sequence[Value]) -> Rows:
    rows = in_buffer(new_buffer(len(vectors), element_type(vectors[0])))
    for number, vector in enumerate(vectors):
        rows.store(number, vector)
    return rows


def evenly_spaced(transfers: Sequence[Any], memref_operand: int) -> Rows | None:
    """The rows that some reads or some writes of whole vectors reach, or None unless they are at equal distances."""
    if not all(_is_plain(transfer, memref_operand) for transfer in transfers):
        return None
    places = [(op.operands[memref_operand], *_without_constant(op.operands[memref_operand + 1])) for op in transfers]
    memref, base, first = places[0]
    stride = places[1][2] - first if len(places) > 1 else ROW_ELEMENTS
    is_even = all(place == (memref, base, first + number * stride) for number, place in enumerate(places))
    return Rows(memref, transfers[0].operands[memref_operand + 1], stride) if is_even and stride >= 0 else None


def _is_plain(transfer: Any, memref_operand: int) -> bool:
    """Whether a transfer has no mask and no bounds, and runs along a flat memref."""
    is_inside = all(flag.value for flag in transfer.attributes["in_bounds"])
    is_along = transfer.attributes["permutation_map"].value == ir.AffineMap.get_identity(1)
    return len(transfer.operands) == 3 and transfer.operands[memref_operand].type.rank == 1 and is_inside and is_along


def _without_constant(index: Value) -> tuple[Value | None, int]:
    """An index as another value, if it needs one, plus a constant."""
    if maker_of(index) == "arith.constant":
        return None, index.owner.attributes["value"].value
    if maker_of(index) == "arith.addi" and maker_of(index.owner.operands[1]) == "arith.constant":
        base, constant = _without_constant(index.owner.operands[0])
        return base, constant + index.owner.operands[1].owner.attributes["value"].value
    return index, 0
