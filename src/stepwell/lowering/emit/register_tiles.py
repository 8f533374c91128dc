"""Tile a reduction for the registers: contractions, windows, and any other reduction across its columns.

for block in first..last:                 # or a part of one, where there are many threads
    copy the block's window               # if the schedule says so
    for pass:                             # one, unless the reduction is deep
        copy the pass's panels            # if the schedule says so
        for row tile, for panel:
            tile = reduce(init)           # linalg operations, which `vectorize` keeps in registers
            store(epilogue(tile))
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor
from stepwell.ir.loops.nest import Nest, OuterLevel, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir.build import Value
from stepwell.lowering.description import Core
from stepwell.lowering.emit.accumulate import steps_per_body
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.kernel import CpuSchedule, is_hot
from stepwell.lowering.emit.pieces import Block, Grid
from stepwell.lowering.emit.prefetch import Prefetch, Steps, panel_prefetches, prefetch_epilogue, stream_prefetches
from stepwell.lowering.emit.staging import StagedPanels, StagedWindow
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.tile_frame import TileFrame
from stepwell.lowering.emit.tile_operations import TileOperations
from stepwell.lowering.emit.tile_reduction import words_per_step
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer, all_of
from stepwell.lowering.schedules.tiling import Tiling, is_chosen_by_block

LEAST_DEPTH = 32  # a shallower tile ends before its epilogue's operands would come from L3
FEW_TILES = 3  # with open rows, the first tiles of a block do all its prefetching, since there may be no others


@dataclass(frozen=True)
class Pass:
    """One pass over a block."""

    outer: dict[Atom, Size]
    first_tile: Size
    first_panel: Size
    last_panel: Size
    panels_ahead: Size  # from its own to those that are fetched meanwhile
    number: Size
    reduction: Nest  # this pass's part of it, which reads the copies of the operands


class RegisterSchedule(CpuSchedule):
    def __init__(self, nest: Nest, tiling: Tiling, core: Core) -> None:
        self._nest, self._tiling, self._line_bytes, self._has_fma = nest, tiling, core.line_bytes, core.has_fma
        self._column = poly.loop(nest.parallel - 1)
        self._row_mask = _row_mask(nest, tiling)
        self._sweep = Sweep(self._column, nest.sizes[nest.parallel - 1], tiling.lanes, tiling.vectors)
        self._grid = Grid(
            tuple(nest.sizes[number] for number in tiling.outer),
            tiling.row_tiles,
            self._sweep.groups,
            (tiling.row_block, tiling.column_block),
            tiling.piece,
            tiling.columns_outermost,
            math.ceil(core.least_tile_work / (math.prod(tiling.piece) * tiling.tile_work(nest))),
        )
        self.tiles, self.fine_tiles = self._grid.tiles, self._grid.fine_tiles
        self.is_hot = is_hot(nest)
        self._window = tiling.window and StagedWindow(tiling.window, nest.update, self._largest_block(), self._column)
        self._pass_sizes = tuple(
            size // tiling.passes if n == tiling.deep else size for n, size in enumerate(nest.sizes)
        )
        self._panels = tiling.panel and StagedPanels.of(
            tiling.panel, self._pass_sizes, self._sweep, tiling.column_block
        )
        self._partial = Tensor((nest.outer_level.update if nest.outer_level else nest.update[0]).type, self._held_shape)
        uses_partial = tiling.separate_epilogue or tiling.passes > 1 or nest.outer_level is not None
        self.scratch = (
            *(part.scratch for part in (self._window, self._panels) if part),
            *[self._partial] * uses_partial,
        )

    @property
    def _held_shape(self) -> Shape:
        """The shape of the scratch in which totals wait."""
        tiling = self._tiling
        return tiling.row_block if tiling.passes > 1 else 1, tiling.height, tiling.column_block * tiling.width

    @property
    def _together(self) -> int:
        """How many of the tiling's row tiles are computed at once."""
        return 1

    def describe(self) -> dict[str, int]:
        return {"rows": self._tiling.height, "columns": self._tiling.width}

    def _largest_block(self) -> Shape:
        """The most iterations that each loop has in one block."""
        tiling, counts = self._tiling, list(self._nest.sizes)
        for number in tiling.outer:
            counts[number] = 1
        counts[self._column.number] = poly.minimum(self._sweep.count, tiling.column_block * tiling.width)
        if tiling.rows:
            inner = poly.maximum(poly.product(tiling.row_sizes[1:]), 1)
            if (
                self._is_by_lines
                and poly.exact_quotient(tiling.row_block, tiling.per_period) is not None
                and len(tiling.rows) == 2
            ):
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
        if tiling.tall != tiling.per_period:
            return period, number, number * (tiling.height - 1) + poly.minimum(number, tiling.tall)
        overlaps = isinstance(tiling.period, int) and tiling.period % tiling.height != 0
        return (
            period,
            number,
            poly.minimum(number * tiling.height, tiling.period - tiling.height) if overlaps else number * tiling.height,
        )

    def _row(self, period: Size, row: Size, may_overrun: bool = True) -> dict[Atom, Size]:
        """The counters of the loops that make up the rows, at one row of a period."""
        tiling = self._tiling
        if may_overrun and not isinstance(tiling.period, int):
            row = poly.minimum(row, tiling.period - 1)  # past the end, the last row is computed again
        index = (
            (*poly.delinearize(period, tiling.row_sizes[:-1]), row)
            if self._is_by_lines
            else poly.delinearize(row, tiling.row_sizes)
        )
        return {poly.loop(number): position for number, position in zip(tiling.rows, index)}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        self._grid.emit(code, first, last, lambda block: self._block(code, block))

    def _block(self, code: Code, block: Block) -> None:
        tiling, nest = self._tiling, self._nest
        outer = {poly.loop(loop): position for loop, position in zip(tiling.outer, block.outer)}
        first_panel, last_panel = block.first_column, block.last_column

        staged: dict[Expr, Load] = {}
        if (window := self._window) and tiling.window:
            starts, counts = self._ranges(code, outer, block)
            is_kept = 0 if self._column in tiling.window.loops else block.keeps_rows
            code.when_less(is_kept, 1, lambda: window.copy(code, tiling.lanes, starts, counts))
            staged[window.operand] = window.load(starts)

        def run_pass(counter: Size) -> None:
            update, moved = expr.replace(nest.update, staged), self._pass_counters(counter)
            update = expr.substitute(update, moved)
            if (panels := self._panels) and tiling.panel:
                (source,) = expr.substitute([tiling.panel], moved)
                is_kept = block.keeps_columns if tiling.passes == 1 else 0
                code.when_less(is_kept, 1, lambda: panels.copy(code, source, outer, first_panel, last_panel))
                update = expr.replace(update, {source: panels.load(first_panel)})
            # With several passes each starts from zero, and the initial value is added afterwards.
            init = nest.init if tiling.passes == 1 else (nest.init[0].like(0),)
            reduction = replace(nest, sizes=self._pass_sizes, stores=(), update=update, init=init)
            reduction = reduction.coalesced(nest.parallel)
            own = Pass(outer, block.first_row, first_panel, last_panel, block.columns_ahead, counter, reduction)
            self._rows(code, own, block.last_row)

        code.repeat(0, tiling.passes, run_pass)

    def _pass_counters(self, number: Size) -> dict[Atom, Size]:
        """The counter of the loop that the passes divide, in terms of the position within one pass."""
        deep = self._tiling.deep
        return {} if deep is None else {poly.loop(deep): poly.loop(deep).poly + number * self._pass_sizes[deep]}

    def _ranges(self, code: Code, outer: dict[Atom, Size], block: Block) -> tuple[Shape, Shape]:
        """Where each loop starts in a block, and how often it runs."""
        tiling, counts = self._tiling, list(self._largest_block())
        starts = [outer.get(poly.loop(number), 0) for number in range(len(counts))]
        column = self._column.number
        starts[column] = block.first_column * tiling.width
        panels = block.last_column - block.first_column
        is_even = self._sweep.count % (tiling.column_block * tiling.width) == 0 or self._grid.blocks[-1] == 1
        if panels != tiling.column_block or not is_even:
            own = poly.minimum(poly.minimum(counts[column], panels * tiling.width), self._sweep.count - starts[column])
            counts[column] = code.name(poly.maximum(own, 0))
        if tiling.rows and not self._grid.has_all_rows:
            (top_period, _, top), (bottom_period, _, bottom) = map(self._locate, (block.first_row, block.last_row - 1))
            bottom = poly.minimum(bottom + tiling.height, tiling.period) - 1
            loop = poly.loop(tiling.rows[0])
            starts[loop.number] = code.name(self._row(top_period, top)[loop])
            counts[loop.number] = code.name(self._row(bottom_period, bottom)[loop] - starts[loop.number] + 1)
        return tuple(starts), tuple(counts)

    def _rows(self, code: Code, block: Pass, last_tile: Size) -> None:
        emit = self._row_tile if self._row_mask is None else self._row_tile_unless_masked
        code.repeat(block.first_tile, last_tile, lambda tile: emit(code, block, tile))

    def _row_tile_unless_masked(self, code: Code, block: Pass, tile: Size) -> None:
        """Where the epilogue uses none of a tile's sums, run it alone."""
        assert self._row_mask
        tiling, (period, _, top) = self._tiling, map(code.name, self._locate(tile))

        def counters_at(row: Size) -> dict[Atom, Size]:
            return block.outer | self._row(period, poly.minimum(top + row, tiling.period - 1))

        vectorizer = Vectorizer(code)
        masked = [
            vectorizer.scalar(~self._row_mask, Point(counters_at(row), Lanes(self._column, 0, 1)))
            for row in range(tiling.height)
        ]

        def finish(row: Size) -> None:
            self._finish_row(code, block, expr.const(0, self._partial.type), counters_at(row))

        code.when(
            all_of(masked), lambda: code.repeat(0, tiling.height, finish), lambda: self._row_tile(code, block, tile)
        )

    def _row_tile(self, code: Code, block: Pass, tile: Size) -> None:
        tiling = self._tiling
        period, number, top = map(code.name, self._locate(tile))

        def run(height: int) -> None:
            # Where there are shorter tiles, a tall one has all of its rows, and one address serves them.
            may_overrun = height < tiling.height or tiling.tall == tiling.per_period

            def counters_at(row: Size) -> dict[Atom, Size]:
                return block.outer | self._row(period, top + row, may_overrun)

            def panel(group: list[Lanes]) -> None:
                def prefetch(row: Size) -> None:
                    prefetch_epilogue(code, self._line_bytes, self._nest, [Point(counters_at(row), v) for v in group])

                if (
                    tiling.prefetch
                    and poly.estimate(poly.product(self._nest.sizes[self._nest.parallel :])) >= LEAST_DEPTH
                ):
                    self._in_last_pass(code, block, lambda: code.repeat(0, height, prefetch))
                self._tile(code, block, tile, TileFrame(height, group, counters_at), group[0])

            self._sweep.emit(code, panel, block.first_panel, block.last_panel)

        if tiling.tall == tiling.per_period:
            run(tiling.height)
        else:
            code.when_less(number, tiling.tall, lambda: run(tiling.height), lambda: run(tiling.height - 1))
        if tiling.separate_epilogue:
            extra = 1 if tiling.tall == tiling.per_period else poly.minimum(poly.maximum(tiling.tall - number, 0), 1)

            def finish(row: Size) -> None:
                self._finish_row(code, block, self._held(block, tile, row), block.outer | self._row(period, top + row))

            self._in_last_pass(code, block, lambda: code.repeat(0, tiling.height - 1 + extra, finish))

    def _in_last_pass(
        self, code: Code, block: Pass, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        code.when_less(self._tiling.passes - 2, block.number, then, otherwise)

    def _held(self, block: Pass, tile: Size, row: Size) -> Load:
        """Where a row's totals wait: between passes, between the steps of an outer level, or for the epilogue."""
        column = self._column.poly - block.first_panel * self._tiling.width
        return expr.load(
            self._partial, self._partial.shape, [tile - block.first_tile if self._tiling.passes > 1 else 0, row, column]
        )

    def _finish_row(self, code: Code, block: Pass, held: Expr, counters: dict[Atom, Size]) -> None:
        """Run the epilogue on one row of totals, such as wait in scratch."""
        values = expr.replace(self._nest.values, {Accumulator(0, held.type): held})
        stores = [replace(store, value=value) for store, value in zip(self._nest.stores, values)]
        counters = {loop: code.name(index) for loop, index in counters.items()}

        def panel(group: list[Lanes]) -> None:
            frame = TileFrame(1, group, lambda row: counters)
            TileOperations(code, 1, frame.width, self._tiling.lanes).store(frame.stores(stores))

        self._sweep.emit(code, panel, block.first_panel, block.last_panel)

    def _tile(self, code: Code, block: Pass, tile: Size, frame: TileFrame, first_vector: Lanes) -> None:
        nest, tiling, reduction = self._nest, self._tiling, block.reduction
        operations = TileOperations(code, frame.height, frame.width, tiling.lanes)
        held = self._held(block, tile, frame.row)
        total = Accumulator(0, held.type)

        def reduce(outer_position: Shape = ()) -> list[Value]:
            sizes = reduction.sizes[reduction.first_inner_loop :]
            own = poly.counters(len(sizes), 2)
            counters = {poly.loop(nest.parallel + n): counter for n, counter in enumerate((*outer_position, *own))}
            totals = operations.compute(frame.expressions(reduction.init, counters))
            prefetches = self._prefetches(code, block, tile, first_vector, (*outer_position, *own))
            update = frame.expressions(reduction.update, counters)
            return operations.reduce(sizes, update, totals, tiling.unroll, tiling.multiplier_name, prefetches)

        def reduce_both_levels(level: OuterLevel) -> list[Value]:
            """Run both levels. The inner one has the registers, so the outer one keeps its totals in scratch."""

            def step(position: Shape) -> None:
                inner = Accumulator(1, reduction.update[0].type)
                update = expr.replace(
                    [fused(level.update, self._has_fma)], {total: held, inner: Accumulator(0, inner.type)}
                )
                update = expr.substitute(update, {poly.loop(nest.parallel + n): at for n, at in enumerate(position)})
                operations.store(frame.stores([Store(held.tensor, held.offset, *update)]), reduce(position))

            operations.store(frame.stores([Store(held.tensor, held.offset, level.init)]))
            code.each(reduction.sizes[nest.parallel : reduction.first_inner_loop], step)
            return operations.compute(frame.expressions([held]))

        totals = reduce_both_levels(reduction.outer_level) if reduction.outer_level else reduce()
        if tiling.passes > 1:
            earlier = expr.select(expr.before(block.number, 1), nest.init[0], held)
            totals = operations.compute(frame.expressions([total + earlier]), totals)

        def hold() -> None:
            operations.store(frame.stores([Store(held.tensor, held.offset, total)]), totals)

        if tiling.separate_epilogue:
            hold()
        else:
            self._in_last_pass(code, block, lambda: operations.store(frame.stores(nest.stores), totals), hold)

    def _prefetches(self, code: Code, block: Pass, tile: Size, lanes: Lanes, position: Shape) -> list[Prefetch]:
        """What a tile fetches of the panels to come, at a position of its reduction loops."""
        tiling, nest, reduction = self._tiling, self._nest, block.reduction
        sizes = reduction.sizes[reduction.first_inner_loop :]
        words = max(1, words_per_step(tiling.multiplier, sizes))
        count = words * steps_per_body((*sizes[:-1], *(size // words for size in sizes[-1:])), tiling.unroll)
        if not tiling.prefetch or not tiling.shared or not is_chosen_by_block(tiling.shared, tiling.outer):
            return []
        if self._grid.blocks[-1] == tiling.passes == 1 or count <= 1:
            return []
        # With one row tile, as in decoding, packed weights are one run of memory that is read once.
        is_stream = tiling.row_tiles == 1 and idioms.panel_of(tiling.shared, self._column)
        blocks_ahead, next_pass = (0, block.number) if is_stream else poly.divide(block.number + 1, tiling.passes)
        column = (lanes.start // tiling.width + blocks_ahead * block.panels_ahead) * tiling.width
        ahead = Point(block.outer, Lanes(self._column, column, tiling.width))
        steps = Steps(self._pass_sizes[nest.parallel :], reduction.sizes[nest.parallel :], position, count)
        (source,) = expr.substitute([tiling.shared], self._pass_counters(next_pass))
        assert isinstance(source, Load)
        if source.args:  # they choose one of several matrices, such as an expert
            values = (code.variable(Vectorizer(code).scalar(arg, ahead)) for arg in source.args)
            chosen = {poly.operand(number): value for number, value in enumerate(values)}
            source = expr.load(source.tensor, source.shape, [poly.substitute(i, chosen) for i in source.index])
        if is_stream:
            return stream_prefetches(code, self._line_bytes, source, ahead, steps)
        if tiling.columns_outermost and tiling.passes == 1 and isinstance(tiling.row_tiles, int):
            tiles = tiling.row_tiles
        else:
            tiles = tiling.row_block if isinstance(tiling.row_tiles, int) else min(tiling.row_block, FEW_TILES)
            tiles = min(tiles, FEW_TILES - 1) if self._row_mask else tiles  # the last ones are often skipped
            tile -= block.first_tile
        tile, tiles = tile // self._together, math.ceil(tiles / self._together)
        return panel_prefetches(code, self._line_bytes, source, ahead, steps, tile, tiles)


def _row_mask(nest: Nest, tiling: Tiling) -> Expr | None:
    """For a product with gathered weights: the condition on a row without which its epilogue ignores its sums."""
    value, column = nest.values[0], poly.loop(nest.parallel - 1)
    if not tiling.shared or not tiling.shared.args or len(nest.stores) > 1 or not expr.is_op(value, "arith.select"):
        return None
    condition, _, other = value.args
    return None if condition.accumulates or other.accumulates or column in condition.loops else condition
