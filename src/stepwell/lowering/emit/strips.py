"""Tile a product for a matrix unit, which reads strips of rows from memory and leaves its sums there.

for pair of strips, for panel:
    held = reduce(0)                      # whole vectors, even in a short last panel
    for row: store(epilogue(held + init))

A strip's rows lie at equal distances, so it never crosses a line of an image. A line's last overlaps the one before.
"""

from dataclasses import replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Load
from stepwell.ir.loops.nest import Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.register_tiles import Pass, RegisterSchedule
from stepwell.lowering.emit.tile_frame import TileFrame
from stepwell.lowering.emit.tile_operations import TileOperations
from stepwell.lowering.emit.vectorizer import Lanes


class StripSchedule(RegisterSchedule):
    """The tiling's register tiles are the strips here."""

    @property
    def _together(self) -> int:
        return 1 if self._tiling.row_tiles == 1 else 2

    @property
    def _held_shape(self) -> Shape:
        return self._together * self._tiling.height, self._tiling.width

    def _locate(self, tile: Size) -> tuple[Size, Size, Size]:
        """A line's last strip ends where the line does, even an open one."""
        line, number, top = super()._locate(tile)
        period, height = self._tiling.period, self._tiling.height
        return line, number, top if isinstance(period, int) else poly.minimum(top, poly.maximum(period - height, 0))

    def _strip_row(self, block: Pass, strip: Size, row: Size, may_be_short: bool) -> dict[Atom, Size]:
        """The counters at one row of a strip. If an open line `may_be_short` of a strip, its last row repeats."""
        line, _, top = self._locate(strip)
        return block.outer | self._row(line, top + row, may_be_short)

    def _rows(self, code: Code, block: Pass, last_tile: Size) -> None:
        tiling, together = self._tiling, self._together

        def pair(number: Size) -> None:
            first = code.name(block.first_tile + number * together)
            second = code.name(poly.minimum(first + together, last_tile) - 1)  # an odd last strip is multiplied twice

            def panel(group: list[Lanes]) -> None:
                code.when_less(
                    tiling.period,
                    tiling.height,
                    lambda: self._multiply(code, block, (first, second), group, may_be_short=True),
                    lambda: self._multiply(code, block, (first, second), group, may_be_short=False),
                )
                code.repeat(first, second + 1, lambda strip: self._finish(code, block, strip, strip - first, group))

            self._sweep.emit(code, panel, block.first_panel, block.last_panel)

        code.repeat(0, poly.ceil_div(last_tile - block.first_tile, together), pair)

    def _multiply(self, code: Code, block: Pass, strips: Shape, group: list[Lanes], may_be_short: bool) -> None:
        tiling, reduction, (first, second) = self._tiling, block.reduction, strips
        panel_width = tiling.width if tiling.panel else tiling.shared and idioms.panel_of(tiling.shared, self._column)
        if panel_width and panel_width % tiling.lanes == 0:  # then the last panel is filled up to whole vectors
            group = [replace(lanes, width=tiling.lanes, live=None) for lanes in group]

        def counters_at(row: Size) -> dict[Atom, Size]:
            which, within = poly.divide(row, tiling.height)
            return self._strip_row(block, first + which * (second - first), within, may_be_short)

        frame = TileFrame(self._together * tiling.height, group, counters_at)
        operations = TileOperations(code, frame.height, frame.width, tiling.lanes)
        sizes = reduction.sizes[reduction.parallel :]
        own = poly.counters(len(sizes), 2)
        update = frame.expressions(
            reduction.update, dict(zip(map(poly.loop, range(reduction.parallel, len(reduction.sizes))), own))
        )
        prefetches = self._prefetches(code, block, first, group[0], own)
        zeros = operations.compute([update[0].like(0)])
        totals = operations.reduce(sizes, update, zeros, tiling.unroll, tiling.multiplier_name, prefetches)
        held = self._held_at(frame.row, group)
        operations.store(frame.stores([Store(held.tensor, held.offset, Accumulator(0, held.type))]), totals)

    def _held_at(self, row: Size, group: list[Lanes]) -> Load:
        return expr.load(self._partial, self._partial.shape, [row, self._column.poly - group[0].start])

    def _finish(self, code: Code, block: Pass, strip: Size, which: Size, group: list[Lanes]) -> None:
        """Run the epilogue on each row of a strip, which is the first of its pair or the second."""
        tiling, nest, (start,) = self._tiling, self._nest, self._nest.init

        def finish(row: Size) -> None:
            held = self._held_at(which * tiling.height + row, group)
            values = expr.replace(
                nest.values, {Accumulator(0, held.type): held if start is start.like(0) else held + start}
            )
            counters = {loop: code.name(at) for loop, at in self._strip_row(block, strip, row, False).items()}
            frame = TileFrame(1, group, lambda _: counters)
            stores = frame.stores([replace(store, value=value) for store, value in zip(nest.stores, values)])
            TileOperations(code, 1, frame.width, tiling.lanes).store(stores)

        code.repeat(0, poly.minimum(tiling.height, tiling.period), finish)
