"""Number a kernel's work for the threads, twice: in blocks for a few threads, and in fine pieces for many.

The runtime deals out ranges of one kind or of the other. A thread does neighbouring fine pieces together, so they can
be as small as one register tile, whatever the number of threads will be.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.code import Code

FINE_PER_PIECE = 8  # the first helper of a launch costs about as much as this many further ones


def _either(
    code: Code, is_coarse: Size, coarse: Callable[[], Sequence[Size]], fine: Callable[[], Sequence[Size]]
) -> list[Size]:
    """Compute some indices, which are not negative, in one way if `is_coarse` is positive and otherwise in another."""
    computed: list[Sequence[Size]] = []

    def branch(compute: Callable[[], Sequence[Size]]) -> Callable[[], list[Value]]:
        def values() -> list[Value]:
            computed.append(compute())
            return [code.index(size) for size in computed[-1]]

        return values

    values = code.choose(code.less(0, is_coarse), branch(coarse), branch(fine))

    def joined(value: Value, a: Size, b: Size) -> Size:
        """The maximum changes nothing, and shows later passes that the value is not negative."""
        most = max(poly.interval(a)[1], poly.interval(b)[1])
        return code.variable(code.index(poly.maximum(code.variable(value, -1, most), 0)), 0, most)

    return [a if isinstance(a, int) and a == b else joined(value, a, b) for value, a, b in zip(values, *computed)]


@dataclass(frozen=True)
class Runs:
    """Work that is a row of equal units, each of which costs some scalar operations."""

    units: Size
    cost: Size
    work_per_piece: int

    def _per_piece(self, parts: int) -> Size:
        return poly.ceil_div(max(1, self.work_per_piece // parts), poly.maximum(self.cost, 1))

    @cached_property
    def tiles(self) -> Size:
        return poly.ceil_div(self.units, self._per_piece(1))

    @cached_property
    def fine_tiles(self) -> Size:
        """The number of fine pieces, which is 0 if all of the work is one piece."""
        if self._per_piece(1) == self._per_piece(FINE_PER_PIECE):
            return 0
        is_shared = poly.minimum(poly.maximum(self.tiles - 1, 0), 1)
        return poly.ceil_div(self.units, self._per_piece(FINE_PER_PIECE)) * is_shared

    def emit(self, code: Code, first: Size, last: Size, body: Callable[[Size], None]) -> None:
        """Run `body` on each unit of a range of pieces."""

        def bounds(offset: Size, parts: int) -> list[Size]:
            per_piece = code.name(self._per_piece(parts))
            return [(first - offset) * per_piece, poly.minimum((last - offset) * per_piece, self.units)]

        if self.fine_tiles == 0:
            start, stop = bounds(0, 1)
        else:
            tiles = code.name(self.tiles)
            start, stop = _either(code, tiles - first, lambda: bounds(0, 1), lambda: bounds(tiles, FINE_PER_PIECE))
        code.repeat(start, stop, body)


@dataclass(frozen=True)
class Block:
    """The register tiles that a thread computes together: all of a schedule's block, or a part of one."""

    outer: Shape
    first_row: Size
    last_row: Size
    first_column: Size
    last_column: Size  # which may lie past the end
    # Each of these is positive if the thread's previous block had the same rows, or the same columns.
    keeps_rows: Size
    keeps_columns: Size
    columns_ahead: Size  # from its columns to those that the thread is likely to take next


@dataclass(frozen=True)
class Grid:
    """Rows by columns of register tiles, for each index of some outer loops. All sizes count such tiles.

    Fine pieces go down the rows first, so that a thread reads only a few columns' weights.
    """

    outer: Shape
    rows: Size
    columns: Size
    block: tuple[int, int]
    piece: tuple[int, int]  # of the fine ones, which there are only if this is smaller than a block
    columns_outermost: bool = False
    least_pieces: int = 1  # with fewer fine ones, the work is too little to share

    @cached_property
    def blocks(self) -> Shape:
        return *self.outer, poly.ceil_div(self.rows, self.block[0]), poly.ceil_div(self.columns, self.block[1])

    @property
    def tiles(self) -> Size:
        return poly.product(self.blocks)

    @cached_property
    def _stripes(self) -> Shape:
        """A stripe is all the rows of one fine piece's columns."""
        return *self.outer, poly.ceil_div(self.columns, self.piece[1])

    @cached_property
    def fine_tiles(self) -> Size:
        count = poly.product(self._stripes) * poly.ceil_div(self.rows, self.piece[0])
        return 0 if self.piece == self.block else count * poly.minimum(count // self.least_pieces, 1)

    @property
    def has_all_rows(self) -> bool:
        """Whether every block has all of the rows."""
        return self.blocks[-2] == 1 and not self._cuts(0)

    def _cuts(self, axis: int) -> bool:
        return self.fine_tiles != 0 and self.piece[axis] != self.block[axis]

    def emit(self, code: Code, first: Size, last: Size, body: Callable[[Block], None]) -> None:
        """Run `body` on each block, or part of one, that a range of pieces covers."""
        if self.fine_tiles == 0:
            code.repeat(first, last, lambda number: body(self._block(self._coarse(code, number, first))))
            return
        tiles, row_blocks = code.name(self.tiles), code.name(self.blocks[-2])
        # The fine pieces lie along the rows of one stripe after another. Each stripe is `span` rows long.
        span = code.name(poly.ceil_div(self.rows, self.piece[0]) * self.piece[0])
        start, stop = (code.name(poly.maximum(bound - tiles, 0) * self.piece[0]) for bound in (first, last))

        def part_at(position: Size) -> Size:
            stripe, row = poly.divide(position, span)
            return stripe * row_blocks + poly.minimum(row, self.rows - 1) // self.block[0]

        def fine(number: Size) -> list[Size]:
            stripe, row_block = map(code.name, poly.divide(number, row_blocks))
            *outer, group = _index(code, stripe, self._stripes)
            top = row_block * self.block[0]
            bottom = poly.minimum(poly.minimum(top + self.block[0], self.rows), stop - stripe * span)
            top, left = poly.maximum(top, start - stripe * span), group * self.piece[1]
            goes_on = poly.minimum(poly.maximum(stop - (stripe + 1) * span, 0), 1)
            return [*outer, top, bottom, left, left + self.piece[1], 0, 0, goes_on * self.piece[1]]

        def run(number: Size) -> None:
            values = _either(code, tiles - first, lambda: self._coarse(code, number, first), lambda: fine(number))
            body(self._block(values))

        bounds = _either(code, tiles - first, lambda: [first, last], lambda: [part_at(start), part_at(stop - 1) + 1])
        code.repeat(bounds[0], bounds[1], run)

    def _coarse(self, code: Code, number: Size, first: Size) -> list[Size]:
        """The fields of the block `number`, in a range that starts at `first`."""
        step = -1 if self.columns_outermost else 1
        index = _index(code, number, (*self.outer, *self.blocks[-2:][::step]))
        row_block, column_block = index[-2:][::step]
        top, left = row_block * self.block[0], column_block * self.block[1]
        bottom = top + self.block[0]
        if self.rows % self.block[0] != 0:
            bottom = code.name(poly.minimum(bottom, self.rows))
        keeps_rows = 0 if self.columns_outermost else poly.minimum(column_block, number - first)
        follows_down = self.columns_outermost or self.blocks[-1] == 1
        keeps_columns = poly.minimum(row_block, number - first) if follows_down else 0
        return [*index[:-2], top, bottom, left, left + self.block[1], keeps_rows, keeps_columns, self.block[1]]

    def _block(self, values: Sequence[Size]) -> Block:
        """A block from its fields. Where its size is fixed that is kept visible, which saves loops of one turn."""
        *outer, top, bottom, left, right, keeps_rows, keeps_columns, ahead = values
        if self.block[0] == 1:
            bottom = top + 1
        if not self._cuts(1):
            left = 0 if self.blocks[-1] == 1 else left
            right = left + self.block[1]
        return Block(tuple(outer), top, bottom, left, right, keeps_rows, keeps_columns, ahead)


def _index(code: Code, number: Size, sizes: Shape) -> list[Size]:
    return [code.name(at) if size != 1 else 0 for at, size in zip(poly.delinearize(number, sizes), sizes)]
