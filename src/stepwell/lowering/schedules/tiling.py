"""The roles that a reduction's loops and operands play, and the tiles that a schedule lays over them."""

from dataclasses import dataclass
from typing import Self

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.dots import ProductShape
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape, Size
from stepwell.lowering.multipliers.multiplier import NO_MULTIPLIER, Multiplier

WORK_PER_BYTE = 16  # the scalar operations that take as long as a byte of weights from memory, where no tile reuses it
UNSHARED_COST = 3  # of a step whose rows share no operand, and which is so bound by its loads
MOST_REPEATED = 0.015  # the share of rows that may be computed twice, to save compiling a shorter tile too


@dataclass(frozen=True)
class Roles:
    """What follows from a reduction's indices alone, whatever its schedule.

    The innermost parallel loop gives the columns, the loops in `rows` the rows, and the others are outermost.
    """

    outer: tuple[int, ...]
    rows: tuple[int, ...]
    period: Size  # the rows along which register tiles are laid, one after another
    line: Size  # the rows of the innermost of those loops
    window: Load | None  # the operand that slides
    panel: Load | None  # the operand that has the columns, and does not slide
    is_window: bool  # whether each column has operands of its own, as in a pool or a depthwise convolution
    deepest: int | None  # the longest reduction loop
    unpacked: Expr | None = None  # the factor that `panel` is unpacked to, if it holds narrow weights

    @classmethod
    def of(cls, nest: Nest) -> Self:
        last = nest.parallel - 1
        column, operands = poly.loop(last), idioms.factors(nest.update)
        sliding = [load for load in expr.loads(nest.update) if idioms.sliding_loops(load, nest.parallel)]
        window = next(iter(sliding), None)
        panel = next((load for load in operands if column in load.loops and load not in sliding), None)
        is_window = not operands or all(column in load.loops for load in operands)
        rows = _row_loops(nest, window, panel, is_window)
        # A window's tile stays on one line, where its rows share loads. A contraction's runs on, and wastes nothing.
        line = poly.product(nest.sizes[number] for number in rows[-1:])
        period = line if is_window else poly.product(nest.sizes[number] for number in rows)
        deepest = max(range(nest.parallel, len(nest.sizes)), key=lambda n: poly.estimate(nest.sizes[n]), default=None)
        outer, unpacked = tuple(n for n in range(last) if n not in rows), None if is_window else _unpacked(nest, panel)
        return cls(outer, tuple(rows), period, line, window, panel, is_window, deepest, unpacked)

    def period_for(self, multiplier: Multiplier | None) -> Size:
        return self.line if multiplier and multiplier.has_strips else self.period

    def product_shape(self, nest: Nest) -> ProductShape:
        """The shape that a multiplier is chosen for. In a padded window's copy, neighbouring taps make one run."""
        inner = nest.sizes[nest.first_inner_loop :]
        run = inner[-1] if inner and isinstance(inner[-1], int) else 0
        if self.window and self.window.padding and len(inner) > 1 and isinstance(inner[-2], int):
            tap = poly.loop(len(nest.sizes) - 2)
            is_next = any(
                poly.coefficient(index, tap) == 1 and len(poly.loops_in(index)) > 1
                for index in self.window.index[-2:-1]
            )
            run *= inner[-2] if is_next and self.window.shape[-1] == run else 1
        rows, line, depth = map(poly.estimate, (self.period, self.line, poly.product(inner)))
        return ProductShape(rows, line, depth, run)

    @property
    def can_copy_panels(self) -> bool:
        """Whether an operand has the columns. If data chooses it, as an expert, the choice must hold for a block."""
        if self.panel is None or (self.panel.args and self.unpacked):
            return False
        return is_chosen_by_block(self.panel, self.outer)

    @property
    def shared(self) -> Load | None:
        """The operand that every row of a tile reads."""
        return None if self.is_window else self.panel


def is_chosen_by_block(operand: Load, outer: tuple[int, ...]) -> bool:
    """Whether the data that chooses an operand's matrix, if any does, changes only with the outer loops."""
    return all(loop.number in outer for arg in operand.args for loop in arg.loops)


def _unpacked(nest: Nest, panel: Load | None) -> Expr | None:
    term = idioms.reduced_term(nest.update)
    if not panel or not term or not idioms.panel_of(panel, poly.loop(nest.parallel - 1)):
        return None
    return next((factor for factor in term.args if factor is not panel and panel in expr.loads([factor])), None)


def _row_loops(nest: Nest, window: Load | None, panel: Load | None, is_window: bool) -> list[int]:
    """The parallel loops along which a register tile's rows share their loads."""
    rows = [number for number in range(nest.parallel - 1) if not (panel and poly.loop(number) in panel.loops)]
    if not window:
        return rows if panel else rows[-1:]
    sliding = idioms.sliding_loops(window, nest.parallel)
    positions = poly.estimate(poly.product(nest.sizes[loop.number] for loop in sliding))
    if panel and not is_window and positions < taps(window, nest):
        return rows  # as in a weight's gradient, the window hardly moves, so the channels must make up the rows
    return [number for number in rows if poly.loop(number) in sliding]


def taps(window: Load, nest: Nest) -> int:
    """The size of a window: the iterations of the reduction loops that share a dimension with other loops."""
    loops = {loop for index in window.index if len(poly.loops_in(index)) > 1 for loop in poly.loops_in(index)}
    return max(
        1, poly.estimate(poly.product(nest.sizes[loop.number] for loop in loops if loop.number >= nest.parallel))
    )


@dataclass(frozen=True)
class Tiling:
    """A schedule's tiles, laid over one reduction's loops, which `Roles` explains.

    Register tiles are laid along each `period` of rows, the first `tall` of them `height` rows high, and the others
    one less. If all are tall, the last overlaps the one before. A thread takes a block of `row_block` by
    `column_block` register tiles at a time, or where there are many threads a run of fine pieces of one.
    """

    outer: tuple[int, ...]
    rows: tuple[int, ...]
    row_sizes: Shape
    period: Size
    height: int
    lanes: int
    vectors: int
    row_block: int = 1
    column_block: int = 1
    piece: tuple[int, int] = (1, 1)  # the row tiles and the panels of a fine piece
    columns_outermost: bool = False  # whether blocks go down the rows first, and so share their panels
    deep: int | None = None  # a reduction loop that a block goes through in `passes` equal parts
    passes: int = 1
    shared: Load | None = None  # the operand that every row reads
    window: Load | None = None  # copied to scratch for each block, with its padding
    panel: Expr | None = None  # copied to scratch for each block, unpacked, in the order in which it is read
    separate_epilogue: bool = False  # it runs over the tile in scratch, row by row
    prefetch: bool = True
    unroll: int = 1
    multiplier: Multiplier | None = None

    @classmethod
    def of(cls, nest: Nest, roles: Roles, height: int, lanes: int, vectors: int, multiplier: Multiplier | None) -> Self:
        """One register tile at a time, in one pass, and with no copies."""
        row_sizes = tuple(nest.sizes[number] for number in roles.rows)
        period = roles.period_for(multiplier)
        return cls(
            roles.outer,
            roles.rows,
            row_sizes,
            period,
            height,
            lanes,
            vectors,
            shared=roles.shared,
            multiplier=multiplier,
        )

    @property
    def multiplier_name(self) -> str:
        return self.multiplier.name if self.multiplier else NO_MULTIPLIER

    @property
    def has_strips(self) -> bool:
        return self.multiplier is not None and self.multiplier.has_strips

    @property
    def per_period(self) -> Size:
        return poly.ceil_div(self.period, self.height)

    @property
    def tall(self) -> Size:
        if self.has_strips:
            return self.per_period
        if not isinstance(self.period, int):
            return (
                poly.maximum(self.period - self.per_period * (self.height - 1), 0)
                if self.shared and self.height > 1
                else self.per_period
            )
        tall = self.period - self.per_period * (self.height - 1)
        overlaps = poly.at_most(tall, 0) or -self.period % self.height <= self.period * MOST_REPEATED
        return self.per_period if overlaps else tall

    @property
    def row_tiles(self) -> Size:
        return self.per_period * (
            1 if self.period == poly.product(self.row_sizes) else poly.product(self.row_sizes[:-1])
        )

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def tile_work(self, nest: Nest) -> int:
        """About how many scalar operations take as long as one register tile."""
        depth = max(1, poly.estimate(poly.product(nest.sizes[nest.parallel :])))
        work = self.height * self.width * (depth + len(nest.parts))
        if self.shared and self.row_tiles == 1:
            return max(work, depth * self.width * expr.byte_width(nest.update[0].type) * WORK_PER_BYTE)
        return work if self.shared else work * UNSHARED_COST
