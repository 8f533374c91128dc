"""A block takes a tile of a contraction's result. It copies the next steps' operands while it multiplies this one's.

The totals then pass through shared memory, so that whatever their layout in registers was, the epilogue reads and
writes global memory in coalesced vectors.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.vectorizer import Vectorizer
from stepwell.lowering.schedules.fields import Field
from stepwell.targets.gpu.code import AWAIT_COPIES, COMMIT_COPIES, ThreadCode, pack
from stepwell.targets.gpu.contraction.multipliers import AWAIT_PRODUCTS, PUBLISH, Term, Work
from stepwell.targets.gpu.contraction.product import Product
from stepwell.targets.gpu.contraction.staging import Stager
from stepwell.targets.gpu.contraction.tiles import LONGEST_SUM, RESULT_PADDING, Tiles, ranked_tiles
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.points import combine, combiner_of
from stepwell.targets.gpu.units import MOST_OPERATIONS, most_lanes

# The most rows of tiles that blocks go down before they go across, so that those running together share L2.
BANDS = (8, 16, 4, 1)


@dataclass(frozen=True)
class ContractionSchedule:
    tiles: Tiles
    band: int

    @property
    def threads(self) -> int:
        return self.tiles.threads

    @property
    def grid(self) -> tuple[Size, Size, Size, int]:
        tiles, product = self.tiles, self.tiles.product
        down, across = (
            poly.ceil_div(product.rows.count, tiles.rows),
            poly.ceil_div(product.columns.count, tiles.columns),
        )
        band = next(n for n in range(self.band, 0, -1) if poly.exact_quotient(down, n) is not None)
        return product.batch.count, down // band, across, band

    @property
    def blocks(self) -> Size:
        return poly.product(self.grid)

    def describe(self) -> dict[str, Field]:
        return self.tiles.fields | {"band": self.band}

    def emit(self, code: ThreadCode) -> None:
        batch, band, across, within = map(code.name, poly.delinearize(code.block, self.grid))
        top, left = code.name(band * self.grid[3] + within) * self.tiles.rows, across * self.tiles.columns
        block = _Block(code, self.tiles, self.tiles.product.batch.counters(code, batch), top, left)
        block.finish(block.accumulate())


def contraction_schedules(product: Product, gpu: Gpu) -> list[ContractionSchedule]:
    """All the schedules of a product that fit the device, with the default first."""
    return [ContractionSchedule(tiles, band) for tiles in ranked_tiles(product, gpu) for band in BANDS]


class _Block:
    def __init__(self, code: ThreadCode, tiles: Tiles, batch: dict[Atom, Size], top: Size, left: Size) -> None:
        self._code, self._tiles, self._batch, self._top, self._left = code, tiles, batch, top, left
        self._product, self._multiplier = product, multiplier = tiles.product, tiles.multiplier
        group, self._lane = map(code.name, poly.divide(code.thread, multiplier.threads))
        self._slice, down, across = map(code.name, poly.delinearize(group, (tiles.slices, tiles.down, tiles.across)))
        self._corner = down * multiplier.rows, across * multiplier.columns
        self._term = Term.of(product.nest.update[0], product.left.value, product.right.value)
        self._steps = poly.ceil_div(product.depth.count, tiles.depth)
        self._stagers: dict[bool, list[Stager]] = {True: [], False: []}  # by whether they copy asynchronously
        self._operands, start = [], 0
        for operand, layout, first in zip((product.left, product.right), tiles.layouts, (top, left)):
            tensor = code.share(operand.type, tiles.stages * layout.count, start)
            self._operands.append(stager := Stager(code, operand, layout, tensor, batch, first))
            self._stagers[operand.is_async(code.gpu)].append(stager)
            start += tiles.stages * layout.count * layout.bytes

    def _begin_async(self, step: Size) -> None:
        def begin() -> None:
            for stager in self._stagers[True]:
                stager.begin(self._in_range(step), buffer)

        if self._stagers[True]:
            buffer = self._code.name(step % self._tiles.stages)
            self._code.when_less(step, self._steps, begin)
            build.operation(COMMIT_COPIES)

    def _in_range(self, step: Size) -> Size:
        if isinstance(step, int) or not isinstance(self._steps, int):
            return step
        return self._code.variable(self._code.index(step), 0, self._steps - 1)

    def _begin_loads(self, step: Size) -> list[Callable[[], None]]:
        """Start a step's loads that go through registers, and return the functions that store them.

        A step beyond the last repeats the last, or reads nothing.
        """
        held = self._code.name(poly.minimum(step, self._steps - 1)) if isinstance(self._steps, int) else step
        return [stager.begin(held, self._code.name(step % self._tiles.stages)) for stager in self._stagers[False]]

    def _step(self, step: Size, totals: list[Value]) -> list[Value]:
        code, tiles, multiplier = self._code, self._tiles, self._multiplier
        if self._stagers[True]:
            build.operation(AWAIT_COPIES, pending=tiles.ahead - 1)
        if multiplier.is_async:
            build.operation(PUBLISH)
        code.barrier()
        stores = self._begin_loads(step + tiles.ahead)
        if not multiplier.is_async:
            self._begin_async(step + tiles.ahead)
        buffer, depth = code.name(step % tiles.stages), self._slice * tiles.slice_depth
        left, right = (replace(s.tile(buffer), own=own, depth=depth) for s, own in zip(self._operands, self._corner))
        totals = multiplier.multiply(Work(code, self._term, self._lane, left, right, tiles.slice_depth), totals)
        for store in stores:
            store()
        if multiplier.is_async:
            self._begin_async(step + tiles.ahead)
            build.operation(AWAIT_PRODUCTS, pending=1)
        return totals

    def accumulate(self) -> list[Value]:
        code, multiplier, combiner = self._code, self._multiplier, combiner_of(self._product.nest)
        for step in range(self._tiles.ahead):
            self._begin_async(step)
            for store in self._begin_loads(step):
                store()
        zeros, stretch = multiplier.start(code, self._product.type), LONGEST_SUM // self._tiles.slice_depth
        if not self._tiles.is_long:
            return multiplier.settled(code.fold(0, self._steps, zeros, self._step))

        def add(number: Size, totals: list[Value]) -> list[Value]:
            stop = code.name(poly.minimum((number + 1) * stretch, self._steps))
            partial = multiplier.settled(code.fold(number * stretch, stop, zeros, self._step))
            return [combine(combiner, *pair) for pair in zip(totals, partial)]

        return code.fold(0, poly.ceil_div(self._steps, stretch), zeros, add)

    def finish(self, totals: list[Value]) -> None:
        code, tiles, product, nest = self._code, self._tiles, self._product, self._product.nest
        pitch, join = tiles.columns + RESULT_PADDING, functools.partial(combine, combiner_of(nest))
        board = code.share(product.type, tiles.slices * tiles.rows * pitch)
        code.barrier()
        for row, column, values in self._multiplier.results(tiles.layouts, self._lane, totals):
            offset = (self._slice * tiles.rows + self._corner[0] + row) * pitch + self._corner[1] + column
            code.write(board, offset, pack(values), len(values))
        code.barrier()

        max_width = min(most_lanes([nest]), max(1, tiles.rows * tiles.columns // tiles.threads))
        columns = replace(
            product.columns, width=code.gpu.width(nest.sizes[nest.parallel - 1], nest.stores[0].tensor.type, max_width)
        )
        width, count = columns.width, tiles.rows * tiles.columns // columns.width
        turns = max(1, count // tiles.threads)
        unroll = next(n for n in (4, 2, 1) if n == 1 or (n <= turns and n * width * len(nest.parts) <= MOST_OPERATIONS))

        def store(turn: Size) -> None:
            """Run the epilogue on one turn's vectors of the result, and store them.

            Threads beyond the last row or column repeat it: with no branch, their loads are issued together.
            """
            vectorizer, points = Vectorizer(code), []
            for part in range(unroll):
                row, vector = poly.divide(
                    ((turn * unroll + part) * tiles.threads + code.thread) % count, tiles.columns // width
                )
                row = code.name(poly.minimum(self._top + row, product.rows.count - 1))
                vector = code.name(poly.minimum(self._left // width + vector, columns.count - 1))
                point = columns.point(code, vector, self._batch | product.rows.counters(code, row))
                offset = (row - self._top) * pitch + vector * width - self._left
                parts = [code.read(board, offset + n * tiles.rows * pitch, width) for n in range(tiles.slices)]
                if nest.init[0] is not expr.const(0, product.type):
                    parts.append(vectorizer.vector(nest.init[0], point))
                points.append(replace(point, accumulators=(functools.reduce(join, parts),)))
            vectorizer.store(nest.stores, points)

        code.repeat(0, turns // unroll, store)
