"""Schedule a reduction in register tiles: contractions, windows, and any other reduction across its columns.

for block in first..last:                 # what a thread takes
    copy the block's window               # if the tiling stages it
    for pass:                             # one, unless the reduction is deep
        copy the pass's panels            # if the tiling stages them
        for row tile, for panel:
            accumulators = init
            for k: accumulators = update(...)
            store(epilogue(accumulators))
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Load, Tensor
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir.build import Value
from stepwell.lowering.description import Core
from stepwell.lowering.emit.accumulate import Accumulation, blocking_for
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.prefetch import Steps, prefetch_epilogue, prefetch_panel
from stepwell.lowering.emit.staging import StagedPanels, StagedWindow
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer
from stepwell.lowering.schedules.tiling import Tiling

UNROLLED_UPDATES = 100  # in one loop body: a 3x3 window fits whole, and the code stays in the decoded-instruction cache
FEW_TILES = 3  # with open rows, the first tiles of a block do all its prefetching, since there may be no others
INLINE_EPILOGUE = 20  # a longer epilogue would spill the tile, so it runs over the tile in scratch instead


@dataclass(frozen=True)
class _Pass:
    outer: dict[Atom, Size]
    first_tile: Size
    first_panel: Size
    last_panel: Size
    number: Size  # of the pass
    reduction: Nest  # this pass's, reading the staged operands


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
        self._pass_sizes = tuple(
            size // tiling.passes if n == tiling.deep else size for n, size in enumerate(nest.sizes)
        )
        self._panels = tiling.panel and StagedPanels.of(
            tiling.panel, self._pass_sizes, self._sweep, tiling.column_block
        )
        self._finishes_apart = (
            len(nest.update) == 1 and len(expr.walk(nest.values)) > INLINE_EPILOGUE and tiling.height > 1
        )
        held = (tiling.row_block if tiling.passes > 1 else 1, tiling.height, tiling.column_block * tiling.width)
        self._partial = Tensor(nest.update[0].type, held)
        uses_partial = self._finishes_apart or tiling.passes > 1
        self.scratch = (
            *(part.scratch for part in (self._window, self._panels) if part),
            *[self._partial] * uses_partial,
        )

    def describe(self) -> dict[str, int]:
        t = self._tiling
        blocks = {"block_rows": t.height * t.row_block, "block_columns": t.width * t.column_block, "passes": t.passes}
        return {"rows": t.height, "columns": t.width, **blocks}

    def _largest_block(self) -> Shape:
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
        code.repeat(first, last, lambda number: self._block(code, number, first))

    def _block(self, code: Code, number: Size, first: Size) -> None:
        tiling, nest = self._tiling, self._nest
        *index, row_block, column_block = (
            code.name(position) if size != 1 else 0
            for position, size in zip(poly.delinearize(number, self._blocks), self._blocks)
        )
        outer = {poly.loop(loop): position for loop, position in zip(tiling.outer, index)}
        first_tile, first_panel = row_block * tiling.row_block, column_block * tiling.column_block
        last_tile, last_panel = first_tile + tiling.row_block, first_panel + tiling.column_block
        last_tile = (
            last_tile
            if tiling.row_tiles % tiling.row_block == 0
            else code.name(poly.minimum(last_tile, tiling.row_tiles))
        )

        def unless_kept(copy: Callable[[], None], is_kept: bool, counter: Size) -> None:
            """The previous block left the same copy behind, unless this one starts the range or a new round."""
            if is_kept:
                code.when_less(poly.minimum(counter, number - first), 1, copy)
            else:
                copy()

        staged: dict[Load, Load] = {}
        if (window := self._window) and tiling.window:
            starts, counts = self._ranges(code, outer, first_tile, last_tile, first_panel)
            unless_kept(
                lambda: window.copy(code, self._core, starts, counts),
                self._column not in tiling.window.loops,
                column_block,
            )
            staged[tiling.window] = window.load(starts)

        def run_pass(counter: Size) -> None:
            operands = {
                load: self._in_pass(staged.get(load, load), counter)
                for load in expr.loads(nest.update)
                if tiling.passes > 1
            }
            operands = staged | operands
            if (panels := self._panels) and tiling.panel:
                source = self._in_pass(tiling.panel, counter)
                is_kept = self._blocks[-1] == tiling.passes == 1
                unless_kept(lambda: panels.copy(code, source, outer, first_panel, last_panel), is_kept, row_block)
                operands[tiling.panel] = panels.load(first_panel)
            update = tuple(fused(part, self._core.has_fma) for part in expr.replace(nest.update, operands))
            reduction = Nest(self._pass_sizes, nest.parallel, (), update).coalesced(nest.parallel)
            block = _Pass(outer, first_tile, first_panel, last_panel, counter, reduction)
            code.repeat(first_tile, last_tile, lambda tile: self._row_tile(code, block, tile))

        code.repeat(0, tiling.passes, run_pass)

    def _in_pass(self, load: Load, number: Size) -> Load:
        deep = self._tiling.deep
        if deep is None:
            return load
        (moved,) = expr.substitute([load], {poly.loop(deep): poly.loop(deep).poly + number * self._pass_sizes[deep]})
        assert isinstance(moved, Load)
        return moved

    def _ranges(
        self, code: Code, outer: dict[Atom, Size], first_tile: Size, last_tile: Size, first_panel: Size
    ) -> tuple[Shape, Shape]:
        """Where each loop starts in a block, and how often it runs."""
        tiling, counts = self._tiling, list(self._largest_block())
        starts = [outer.get(poly.loop(number), 0) for number in range(len(counts))]
        column = self._column.number
        starts[column] = first_panel * tiling.width
        if self._sweep.count % (tiling.column_block * tiling.width) != 0 and self._blocks[-1] != 1:
            counts[column] = code.name(
                poly.maximum(poly.minimum(counts[column], self._sweep.count - starts[column]), 0)
            )
        if tiling.rows and self._blocks[-2] != 1:
            (top_period, _, top), (bottom_period, _, bottom) = self._locate(first_tile), self._locate(last_tile - 1)
            bottom = poly.minimum(bottom + tiling.height, tiling.period) - 1
            loop = poly.loop(tiling.rows[0])
            starts[loop.number] = code.name(self._row(top_period, top)[loop])
            counts[loop.number] = code.name(self._row(bottom_period, bottom)[loop] - starts[loop.number] + 1)
        return tuple(starts), tuple(counts)

    def _row_tile(self, code: Code, block: _Pass, tile: Size) -> None:
        tiling = self._tiling
        period, number, top = map(code.name, self._locate(tile))

        def run(height: int) -> None:
            # Where there are shorter tiles, a tall one has all of its rows, and one address serves them.
            may_overrun = not isinstance(tiling.period, int) and (
                height < tiling.height or tiling.tall == tiling.per_period
            )
            rows = [block.outer | self._row(period, top + row, may_overrun) for row in range(height)]
            if len(tiling.rows) > 1 or may_overrun:
                rows = [
                    {loop: index if self._is_by_lines else code.name(index) for loop, index in row.items()}
                    for row in rows
                ]
            self._sweep.emit(
                code, lambda group: self._tile(code, block, tile, rows, group), block.first_panel, block.last_panel
            )

        if tiling.tall == tiling.per_period:
            run(tiling.height)
        else:
            code.when_less(number, tiling.tall, lambda: run(tiling.height), lambda: run(tiling.height - 1))
        if self._finishes_apart:
            extra = 1 if tiling.tall == tiling.per_period else poly.minimum(poly.maximum(tiling.tall - number, 0), 1)

            def finish(row: Size) -> None:
                self._finish_row(code, block, self._held(block, tile, row), block.outer | self._row(period, top + row))

            code.when_less(tiling.passes - 2, block.number, lambda: code.repeat(0, tiling.height - 1 + extra, finish))

    def _held(self, block: _Pass, tile: Size, row: Size) -> Load:
        """Where a row's sums wait, between passes or for the epilogue."""
        column = self._column.poly - block.first_panel * self._tiling.width
        return expr.load(
            self._partial, self._partial.shape, [tile - block.first_tile if self._tiling.passes > 1 else 0, row, column]
        )

    def _finish_row(self, code: Code, block: _Pass, held: Load, counters: dict[Atom, Size]) -> None:
        values = expr.replace(self._nest.values, {Accumulator(0, held.type): held})
        stores = [Store(store.tensor, store.offset, value) for store, value in zip(self._nest.stores, values)]
        counters = {loop: code.name(index) for loop, index in counters.items()}
        self._sweep.emit(
            code,
            lambda group: Vectorizer(code).store(stores, [Point(counters, lanes) for lanes in group]),
            block.first_panel,
            block.last_panel,
        )

    def _tile(self, code: Code, block: _Pass, tile: Size, rows: list[dict[Atom, Size]], group: list[Lanes]) -> None:
        nest, reduction, passes = self._nest, block.reduction, self._tiling.passes
        cells = [(row, lanes) for row in rows for lanes in group]
        reducing = [poly.loop(number) for number in range(nest.parallel, len(reduction.sizes))]
        held = [self._held(block, tile, number // len(group)) for number in range(len(cells))]

        def points(totals: Sequence[Value], position: Shape = ()) -> list[Point]:
            at, count = dict(zip(reducing, position)), len(nest.update)
            return [
                Point(row | at, lanes, tuple(totals[n * count : (n + 1) * count]))
                for n, (row, lanes) in enumerate(cells)
            ]

        def evaluate(parts: Sequence[Sequence[Expr]], totals: Sequence[Value] = ()) -> list[Value]:
            vectorizer = Vectorizer(code)
            return [vectorizer.vector(part, point) for point, its in zip(points(totals), parts) for part in its]

        def step(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
            vectorizer = Vectorizer(code)
            self._prefetch_panel(code, block, tile, group[0], positions)
            for position in positions:
                totals = [
                    vectorizer.vector(update, point)
                    for point in points(totals, position)
                    for update in reduction.update
                ]
            return totals

        def hold() -> None:
            vectorizer = Vectorizer(code)
            for load, point in zip(held, points(totals)):
                vectorizer.store([Store(load.tensor, load.offset, Accumulator(0, load.type))], [point])

        code.when_less(passes - 2, block.number, lambda: prefetch_epilogue(code, self._core, nest, points(())))
        blocking = blocking_for(nest.update, bool(idioms.factors(nest.update)))
        unroll = min(9, UNROLLED_UPDATES // (len(cells) * max(1, len(expr.walk(reduction.update)) // 4)))
        totals = evaluate([nest.init if passes == 1 else [nest.init[0].like(0)]] * len(cells))
        totals = Accumulation(code, step, unroll, blocking).run(reduction.sizes[nest.parallel :], totals)
        if passes > 1:
            so_far = Accumulator(0, nest.init[0].type)
            first, later = [[so_far + nest.init[0]]] * len(cells), [[so_far + load] for load in held]
            sums = totals
            totals = code.choose(
                code.less(block.number, 1),
                lambda: evaluate(first, sums),
                lambda: evaluate(later, sums),
            )
        if self._finishes_apart:
            hold()
        else:
            code.when_less(passes - 2, block.number, lambda: Vectorizer(code).store(nest.stores, points(totals)), hold)

    def _prefetch_panel(self, code: Code, block: _Pass, tile: Size, lanes: Lanes, positions: Sequence[Shape]) -> None:
        tiling, nest = self._tiling, self._nest
        if not tiling.shared or tiling.shared.args or self._blocks[-1] == tiling.passes == 1 or len(positions) == 1:
            return
        if tiling.row_tiles == 1 and idioms.panel_of(tiling.shared, self._column):
            return  # it reads its weights in one run, as in decoding, and the hardware streams that faster unaided
        blocks_ahead, next_pass = poly.divide(block.number + 1, tiling.passes)
        column = (lanes.start // tiling.width + blocks_ahead * tiling.column_block) * tiling.width
        ahead = Point(block.outer, Lanes(self._column, column, tiling.width))
        steps = Steps(self._pass_sizes[nest.parallel :], block.reduction.sizes[nest.parallel :], positions)
        prefetch_panel(
            code,
            self._core,
            self._in_pass(tiling.shared, next_pass),
            ahead,
            steps,
            tile - block.first_tile,
            tiling.row_block if isinstance(tiling.row_tiles, int) else min(tiling.row_block, FEW_TILES),
        )
