"""Schedule a reduction in register tiles: contractions, windows, and any other reduction across its columns.

    for block in first..last:                 # what a thread takes
        copy the block's window and panels    # if the tiling stages them
        for row tile, for panel:
            accumulators = init
            for k: accumulators = update(...)
            store(epilogue(accumulators))
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepwell.ir import expr, idioms, poly
from stepwell.ir.build import Value
from stepwell.ir.expr import Accumulator, Expr, Load, Tensor
from stepwell.ir.nest import Nest, Store
from stepwell.ir.poly import Atom, Shape, Size
from stepwell.lowering.accumulate import Accumulation, blocking_for
from stepwell.lowering.code import Code
from stepwell.lowering.description import Core
from stepwell.lowering.staging import StagedPanels, StagedWindow
from stepwell.lowering.sweep import Sweep
from stepwell.lowering.tiling import Tiling
from stepwell.lowering.vector_math import fused
from stepwell.lowering.vectorize import Lanes, Point, Vectorizer

UNROLLED_UPDATES = 100  # in one loop body: a 3x3 window fits whole, and the code stays in the decoded-instruction cache
INLINE_EPILOGUE = 20  # a longer epilogue would spill the tile, so it runs over the tile in scratch instead


@dataclass(frozen=True)
class _Block:
    outer: dict[Atom, Size]
    first_tile: Size
    first_panel: Size
    last_panel: Size
    update: tuple[Expr, ...]


class RegisterSchedule:
    def __init__(self, nest: Nest, tiling: Tiling, core: Core) -> None:
        self._nest, self._tiling, self._core = nest, tiling, core
        self._column = poly.loop(nest.parallel - 1)
        self._sweep = Sweep(self._column, nest.sizes[nest.parallel - 1], tiling.lanes, tiling.vectors)
        self._blocks = (
            *(nest.sizes[number] for number in tiling.outer),
            poly.ceil_div(tiling.row_tiles, tiling.row_block),
            poly.ceil_div(self._sweep.groups, tiling.column_block),
        )
        self.tiles = poly.product(self._blocks)
        self._window = tiling.window and StagedWindow(tiling.window, self._largest_block(), self._column)
        self._panels = tiling.panel and StagedPanels.of(tiling.panel, nest, self._sweep, tiling.column_block)
        is_long = len(nest.update) == 1 and len(expr.walk(nest.values)) > INLINE_EPILOGUE and tiling.height > 1
        self._spill = Tensor(nest.update[0].type, (tiling.height, tiling.column_block * tiling.width)) if is_long else None
        self.scratch = (*(part.scratch for part in (self._window, self._panels) if part), *([self._spill] if self._spill else []))

    def describe(self) -> dict[str, int]:
        t = self._tiling
        return {"rows": t.height, "columns": t.width, "block_rows": t.height * t.row_block, "block_columns": t.width * t.column_block}

    def _largest_block(self) -> Shape:
        tiling, counts = self._tiling, list(self._nest.sizes)
        for number in tiling.outer:
            counts[number] = 1
        counts[self._column.number] = poly.minimum(self._sweep.count, tiling.column_block * tiling.width)
        if tiling.rows:
            inner = poly.maximum(poly.product(tiling.row_sizes[1:]), 1)
            if self._is_by_lines and poly.exact_quotient(tiling.row_block, tiling.per_period) is not None and len(tiling.rows) == 2:
                reach = tiling.row_block // tiling.per_period
            else:
                reach = poly.ceil_div(tiling.row_block * tiling.height - 1, inner) + 1
            counts[tiling.rows[0]] = poly.minimum(reach, tiling.row_sizes[0])
        return tuple(counts)

    @property
    def _is_by_lines(self) -> bool:
        return self._tiling.period != poly.product(self._tiling.row_sizes)

    def _locate(self, tile: Size) -> tuple[Size, Size, Size]:
        """A register tile's period, its number in that period, and its first row there."""
        tiling = self._tiling
        period, number = poly.divide(tile, tiling.per_period) if self._is_by_lines else (0, tile)
        taller = number if tiling.tall == tiling.per_period else poly.minimum(number, tiling.tall)
        return period, number, number * (tiling.height - 1) + taller

    def _row(self, period: Size, row: Size) -> dict[Atom, Size]:
        tiling = self._tiling
        if not isinstance(tiling.period, int):
            row = poly.minimum(row, tiling.period - 1)  # past the end, the last row is computed again
        index = (*poly.delinearize(period, tiling.row_sizes[:-1]), row) if self._is_by_lines else poly.delinearize(row, tiling.row_sizes)
        return {poly.loop(number): position for number, position in zip(tiling.rows, index)}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        code.repeat(first, last, lambda number: self._block(code, number, first))

    def _block(self, code: Code, number: Size, first: Size) -> None:
        tiling, nest = self._tiling, self._nest
        *index, row_block, column_block = (
            code.name(position) if size != 1 else 0 for position, size in zip(poly.delinearize(number, self._blocks), self._blocks)
        )
        outer = {poly.loop(loop): position for loop, position in zip(tiling.outer, index)}
        first_tile, first_panel = row_block * tiling.row_block, column_block * tiling.column_block
        last_tile, last_panel = first_tile + tiling.row_block, first_panel + tiling.column_block
        last_tile = last_tile if tiling.row_tiles % tiling.row_block == 0 else code.name(poly.minimum(last_tile, tiling.row_tiles))

        def unless_kept(copy: Callable[[], None], is_kept: bool, counter: Size) -> None:
            """The previous block left the same copy behind, unless this one starts the range or a new round."""
            if is_kept:
                code.when_less(poly.minimum(counter, number - first), 1, copy)
            else:
                copy()

        staged: dict[Load, Expr] = {}
        if (window := self._window) and tiling.window:
            starts, counts = self._ranges(code, outer, first_tile, last_tile, first_panel)
            unless_kept(lambda: window.copy(code, self._core, starts, counts), self._column not in tiling.window.loops, column_block)
            staged[tiling.window] = window.load(starts)
        if (panels := self._panels) and tiling.panel:
            unless_kept(lambda: panels.copy(code, outer, first_panel, last_panel), self._blocks[-1] == 1, row_block)
            staged[tiling.panel] = panels.load(first_panel)
        update = tuple(fused(part, self._core) for part in expr.replace(nest.update, staged))
        block = _Block(outer, first_tile, first_panel, last_panel, update)
        code.repeat(first_tile, last_tile, lambda tile: self._row_tile(code, block, tile))

    def _ranges(self, code: Code, outer: dict[Atom, Size], first_tile: Size, last_tile: Size, first_panel: Size) -> tuple[Shape, Shape]:
        """Where each loop starts in a block, and how often it runs."""
        tiling, counts = self._tiling, list(self._largest_block())
        starts = [outer.get(poly.loop(number), 0) for number in range(len(counts))]
        column = self._column.number
        starts[column] = first_panel * tiling.width
        if self._sweep.count % (tiling.column_block * tiling.width) != 0 and self._blocks[-1] != 1:
            counts[column] = code.name(poly.maximum(poly.minimum(counts[column], self._sweep.count - starts[column]), 0))
        if tiling.rows and self._blocks[-2] != 1:
            (top_period, _, top), (bottom_period, _, bottom) = self._locate(first_tile), self._locate(last_tile - 1)
            bottom = poly.minimum(bottom + tiling.height, tiling.period) - 1
            loop = poly.loop(tiling.rows[0])
            starts[loop.number] = code.name(self._row(top_period, top)[loop])
            counts[loop.number] = code.name(self._row(bottom_period, bottom)[loop] - starts[loop.number] + 1)
        return tuple(starts), tuple(counts)

    def _row_tile(self, code: Code, block: _Block, tile: Size) -> None:
        tiling = self._tiling
        period, number, top = map(code.name, self._locate(tile))

        def run(height: int) -> None:
            rows = [block.outer | self._row(period, top + row) for row in range(height)]
            if len(tiling.rows) > 1 or not isinstance(tiling.period, int):
                rows = [{loop: index if self._is_by_lines else code.name(index) for loop, index in row.items()} for row in rows]
            self._sweep.emit(code, lambda group: self._tile(code, block, tile, rows, group), block.first_panel, block.last_panel)

        if tiling.tall == tiling.per_period:
            run(tiling.height)
        else:
            code.when_less(number, tiling.tall, lambda: run(tiling.height), lambda: run(tiling.height - 1))
        if self._spill:
            height = tiling.height - 1 + (1 if tiling.tall == tiling.per_period else poly.minimum(poly.maximum(tiling.tall - number, 0), 1))
            code.repeat(0, height, lambda row: self._finish_row(code, block, row, block.outer | self._row(period, top + row)))

    def _spilled(self, block: _Block, row: Size) -> Load:
        assert self._spill
        return expr.load(self._spill, self._spill.shape, [row, self._column.poly - block.first_panel * self._tiling.width])

    def _finish_row(self, code: Code, block: _Block, row: Size, counters: dict[Atom, Size]) -> None:
        nest, spilled = self._nest, self._spilled(block, row)
        values = expr.replace(nest.values, {Accumulator(0, spilled.type): spilled})
        stores = [Store(store.tensor, store.offset, value) for store, value in zip(nest.stores, values)]
        counters = {loop: code.name(index) for loop, index in counters.items()}
        self._sweep.emit(
            code, lambda group: Vectorizer(code).store(stores, [Point(counters, lanes) for lanes in group]), block.first_panel, block.last_panel
        )

    def _tile(self, code: Code, block: _Block, tile: Size, rows: list[dict[Atom, Size]], group: list[Lanes]) -> None:
        nest, results = self._nest, len(self._nest.update)
        cells = [(row, lanes) for row in rows for lanes in group]
        reducing = [poly.loop(number) for number in range(nest.parallel, len(nest.sizes))]

        def step(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
            vectorizer = Vectorizer(code)
            self._prefetch(code, block, tile, group, positions)
            for position in positions:
                at = dict(zip(reducing, position))
                points = [Point(row | at, lanes, tuple(totals[n * results : (n + 1) * results])) for n, (row, lanes) in enumerate(cells)]
                totals = [vectorizer.vector(update, point) for point in points for update in block.update]
            return totals

        start = Vectorizer(code)
        totals = [start.vector(init, Point(row, lanes)) for row, lanes in cells for init in nest.init]
        is_contraction = bool(idioms.factors(nest.update))
        blocking = blocking_for(nest.update, is_contraction) if idioms.reduced_term(nest.update) else None
        unroll = min(9, UNROLLED_UPDATES // (len(cells) * max(1, len(expr.walk(block.update)) // 4)))
        totals = Accumulation(code, step, unroll, blocking).run(nest.sizes[nest.parallel :], totals)

        points = [Point(row, lanes, tuple(totals[n * results : (n + 1) * results])) for n, (row, lanes) in enumerate(cells)]
        finish = Vectorizer(code)
        for number, point in enumerate(points):
            spilled = self._spill and self._spilled(block, number // len(group))
            finish.store([Store(spilled.tensor, spilled.offset, Accumulator(0, spilled.type))] if spilled else nest.stores, [point])

    def _prefetch(self, code: Code, block: _Block, tile: Size, group: list[Lanes], positions: Sequence[Shape]) -> None:
        """While a block computes, fetch the next block's panels from memory, spread evenly over its register tiles."""
        tiling, nest, column = self._tiling, self._nest, self._column
        source = next((load for load in idioms.factors(nest.update) if column in load.loops and column not in idioms.sliding_loops(load, nest.parallel)), None)
        depth = poly.product(nest.sizes[nest.parallel :])
        if source is None or source.args or self._blocks[-1] == 1 or len(positions) == 1 or not isinstance(depth, int):
            return
        if not idioms.panel_of(source, column) and source.stride(column) != depth:
            return
        if poly.loops_in(source.offset) & {poly.loop(number) for number in tiling.rows}:
            return
        ahead = (group[0].start // tiling.width + tiling.column_block) * tiling.width
        base = poly.substitute(source.offset, dict.fromkeys(source.loops, 0) | block.outer | {column: ahead})
        share = math.ceil(tiling.width / tiling.row_block)  # elements for each step of the reduction
        line = self._core.line_bytes // expr.byte_width(source.type)
        start = base + ((tile - block.first_tile) * depth + poly.linearize(positions[0], nest.sizes[nest.parallel :])) * share
        for offset in range(0, share * len(positions), line):
            code.prefetch(source.tensor, start + offset)
