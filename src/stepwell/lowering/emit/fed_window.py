"""Compute a product's lines just before the window that reads them, into a ring of lines in scratch.

for band of lines, group of channels:         # a piece
    for line in the band:
        for each line of the product that it reads and that the ring lacks:
            ring[that line mod its length] = product(...), or the padding
        store(window(ring))

The ring holds the padding at both ends of each line too, so the window tests no bounds.
"""

from dataclasses import dataclass, replace

from stepwell.ir.analysis.pipelines import FedWindow
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Size
from stepwell.lowering.emit.code import Code, inner_symbol
from stepwell.lowering.emit.kernel import CpuSchedule, is_hot
from stepwell.lowering.emit.pieces import Block, Grid
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.emit.tile_operations import write_copy


@dataclass(frozen=True)
class Ring:
    """The scratch, and both nests for one line of one group of channels. Symbols say which line and group."""

    scratch: Tensor
    product: Nest
    window: Nest
    outer: tuple[Atom, ...]  # for the images, and then the group
    product_line: Atom
    window_line: Atom

    @staticmethod
    def of(fed: FedWindow, channels: int) -> "Ring":
        load, down, across, window = fed.load, fed.down, fed.across, fed.window
        *images, lines, pixels, all_channels = load.shape
        counts = (*images, all_channels // channels, lines, window.shape[-3])
        *outer, product_line, window_line = (inner_symbol(number, count) for number, count in enumerate(counts))
        reached = (poly.estimate(window.shape[-2]) - 1) * across.stride + across.reach
        length = 1 << (down.reach - 1).bit_length()
        scratch = Tensor(load.type, (length, max(reached, poly.estimate(pixels) - across.start), channels))
        pixel, channel = poly.counters(2)

        def one_line(nest: Nest, line: Atom) -> Nest:
            depth = nest.sizes[nest.parallel :]
            old = (*(atom.poly for atom in outer[:-1]), line.poly, pixel, outer[-1].poly * channels + channel)
            return nest.with_loops((nest.shape[-2], channels, *depth), 2, (*old, *poly.counters(len(depth), 2)))

        product = one_line(fed.product, product_line)
        place = ((product_line.poly - down.start) % length, pixel - across.start, channel)
        product = replace(product, stores=(Store(scratch, poly.linearize(place, scratch.shape), *product.values),))
        window = one_line(window, window_line)
        (old,) = (each for each in window.loads if each.tensor is load.tensor)
        new = expr.load(
            scratch, scratch.shape, [(old.index[-3] - down.start) % length, old.index[-2] - across.start, channel]
        )
        window = window.with_expressions(expr.replace(window.expressions, {old: new}))
        return Ring(scratch, product, window, tuple(outer), product_line, window_line)


class FedWindowSchedule(CpuSchedule):
    def __init__(
        self, fed: FedWindow, ring: Ring, product: RegisterSchedule, window: RegisterSchedule, band: int, lanes: int
    ) -> None:
        self._fed, self._ring, self._product, self._window, self._lanes = fed, ring, product, window, lanes
        *images, lines, _, channels = fed.window.shape
        self._grid = Grid(tuple(images), lines, channels // ring.scratch.shape[-1], block=(band, 1), piece=(1, 1))
        self.tiles, self.fine_tiles = self._grid.tiles, self._grid.fine_tiles
        self.scratch = (ring.scratch, *product.scratch, *window.scratch)
        self.is_hot = is_hot(fed.product)

    def describe(self) -> dict[str, int]:
        return self._product.describe()

    def emit(self, code: Code, first: Size, last: Size) -> None:
        length, width, _ = self._ring.scratch.shape
        left = -self._fed.across.start
        right = left + self._fed.load.shape[-2]
        self._pad(code, 0, length, 0, left)
        self._pad(code, 0, length, right, width - right)
        self._grid.emit(code, first, last, lambda block: self._band(code, block))

    def _pad(self, code: Code, top: Size, lines: Size, left: Size, pixels: Size) -> None:
        if pixels != 0 and (padding := self._fed.load.padding):
            scratch, (line, pixel, channel) = self._ring.scratch, poly.counters(3)
            store = Store(scratch, poly.linearize((top + line, left + pixel, channel), scratch.shape), padding.fill)
            write_copy(code, Nest((lines, pixels, scratch.shape[-1]), 3, (store,)).coalesced(), self._lanes)

    def _band(self, code: Code, block: Block) -> None:
        ring, down, (length, width, _) = self._ring, self._fed.down, self._ring.scratch.shape

        def produce(padded_line: Size) -> None:
            def compute() -> None:
                with code.binding({ring.product_line: poly.maximum(padded_line + down.start, 0)}):
                    self._product.emit(code, 0, self._product.tiles)

            is_inside = code.in_bounds(padded_line + down.start, self._fed.load.shape[-3])
            code.when(is_inside, compute, lambda: self._pad(code, padded_line % length, 1, 0, width))

        def consume(line: Size) -> None:
            kept = max(0, down.reach - down.stride) * poly.minimum(poly.maximum(line - block.first_row, 0), 1)
            code.repeat(line * down.stride + kept, line * down.stride + down.reach, produce)
            with code.binding({ring.window_line: line}):
                self._window.emit(code, 0, self._window.tiles)

        with code.binding(dict(zip(ring.outer, (*block.outer, block.first_column)))):
            code.repeat(block.first_row, block.last_row, consume)
