"""The multiplier for AMX, through upstream's x86 dialect.

The unit has eight tiles of up to 16 rows of 64 bytes. Four hold the sums of two strips of rows by two vectors of
columns, and two hold each operand, so a step is four products for four loads. LLVM assigns the tiles, and gives each
one shape for a whole function. So all of a kernel's strips must have the same height, and all its steps one depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from stepwell.ir.analysis.dots import ProductShape, signless
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.mlir.vectors import maker_of
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile
from stepwell.targets.cpu.amx.memory import ROW_ELEMENTS, Rows, copied, evenly_spaced, in_buffer, new_buffer, rows_of

MOST_ROWS = 16
_STORE = "x86.amx.tile_store"
_CYCLES_TO_STORE = 1.5  # for each vector of sums, which reaches the epilogue only through memory


@dataclass(frozen=True)
class Amx(Multiplier):
    """Its accumulators are a tile for each strip and each vector."""

    tile: tuple[int, int] | None = (MOST_ROWS, 2)
    has_strips: bool = True

    def words(self, count: int) -> int:
        return next((words for words in range(MOST_ROWS, 1, -1) if count and count % words == 0), 0)

    def speed(self, shape: ProductShape) -> float:
        """A shallow tile takes as long as a whole one, and a short strip waits for its weights."""
        share = self.words(shape.run) / MOST_ROWS * min(shape.line / MOST_ROWS, shape.rows / (2 * MOST_ROWS), 1)
        cycles = shape.depth * self.operands.depth / 2  # that FMA takes for a vector of sums
        return cycles / (cycles / (self.rate * share) + _CYCLES_TO_STORE) if share and cycles else 0

    def start(self, totals: Tile) -> Tile:
        return [[self._started(column) for column in zip(*strip)] for strip in _strips(totals)]

    def step(self, accumulators: Tile, lhs: Sequence[Value], rhs: Sequence[Value]) -> Tile:
        vectors, words = len(accumulators[0]), lhs[0].type.shape[0]
        strips = _strips(lhs)
        lefts, rights = list(map(rows_of, strips)), [rows_of(rhs[vector::vectors]) for vector in range(vectors)]
        return self._multiplied(accumulators, lefts, rights, len(strips[0]), words)

    def finish(self, accumulators: Tile) -> Tile:
        return [list(row) for strip in accumulators for row in zip(*map(self._finished, strip))]

    def _started(self, totals: Sequence[Value]) -> Value:
        type = _tile_type(len(totals), ROW_ELEMENTS, self.operands.total)
        return (
            build.value("x86.amx.tile_zero", [], type) if all(map(_is_zero, totals)) else _loaded(copied(totals), type)
        )

    def _multiplied(self, totals: Tile, lefts: list[Rows], rights: list[Rows], height: int, words: int) -> Tile:
        left, right, total, depth = self.operands
        left_type = _tile_type(height, words * depth, signless(left))
        # In this order, the first product can start after two loads.
        first = _loaded(lefts[0], left_type)
        columns = [_loaded(rows, _tile_type(words, ROW_ELEMENTS * depth, signless(right))) for rows in rights]
        strips = [first, *(_loaded(rows, left_type) for rows in lefts[1:])]
        marks = {f"isZext{side}": ir.UnitAttr.get() for side, type in (("Lhs", left), ("Rhs", right)) if type == "u8"}
        name = "x86.amx.tile_muli" if total == "i32" else "x86.amx.tile_mulf"
        return [
            [build.value(name, [strip, column, sums], sums.type, **marks) for column, sums in zip(columns, row)]
            for strip, row in zip(strips, totals)
        ]

    def _finished(self, tile: Value) -> list[Value]:
        height = int(str(tile.type).partition("<")[2].partition("x")[0])  # the bindings have no class for this type
        rows = in_buffer(new_buffer(height, self.operands.total))
        _store(rows, tile)
        return [rows.load(row) for row in range(height)]


def _strips(rows: Sequence[Any]) -> list[Sequence[Any]]:
    """A register tile's rows as two equal halves, or whole if their number is odd. A lone strip may be halved too."""
    return [rows] if len(rows) % 2 else [rows[: len(rows) // 2], rows[len(rows) // 2 :]]


def _tile_type(rows: int, columns: int, element: str) -> str:
    return f"!x86.amx.tile<{rows}x{columns}x{element}>"


def _is_zero(value: Value) -> bool:
    if maker_of(value) in ("vector.broadcast", "vector.shuffle"):
        return all(map(_is_zero, value.owner.operands))
    number = getattr(value.owner.attributes["value"], "value", None) if maker_of(value) == "arith.constant" else None
    return number == 0


def _loaded(rows: Rows, type: str) -> Value:
    operands = [rows.memref, rows.start, build.constant(rows.stride, "index")]
    return build.value("x86.amx.tile_load", operands, type, operandSegmentSizes=build.segments(1, 1, 1))


def _store(rows: Rows, tile: Value) -> None:
    operands = [rows.memref, rows.start, tile, build.constant(rows.stride, "index")]
    build.operation(_STORE, operands, operandSegmentSizes=build.segments(1, 1, 1, 1))


def store_tiles_directly(module: ir.Module) -> None:
    """Where all the rows of a finished tile are only written somewhere, store the tile there and not on the stack."""
    for store in [op for func in kernels(module) for op in all_operations(func) if op.name == _STORE]:
        buffer, _, tile, _ = store.operands
        loads = sorted((use.owner.operation for use in buffer.uses if use.owner.name == "vector.load"), key=_row_of)
        writes = [use.owner.operation for load in loads for use in load.result.uses]
        is_only_written = len(writes) == len(loads) > 0 and all(op.name == "vector.transfer_write" for op in writes)
        rows = evenly_spaced(writes, memref_operand=1) if is_only_written else None
        if rows and rows.stride >= ROW_ELEMENTS and all(op.block == store.block for op in writes):
            with ir.InsertionPoint(writes[-1]), store.location:
                _store(rows, tile)
            for op in (*writes, *loads, store):
                op.erase()


def _row_of(load: Any) -> int:
    """The offset that `Rows.load` gave a load."""
    return int(load.operands[1].owner.operands[1].owner.attributes["value"].value)
