"""Copy the part of an operand that one block of a reduction reads into scratch, in a form that is faster to read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.tile_frame import TileFrame
from stepwell.lowering.emit.tile_operations import TileOperations, write_copy
from stepwell.lowering.emit.vectorizer import TRANSPOSED_ROWS, Lanes

MOST_FIELDS = 4  # the codes in a byte


class StagedWindow:
    """The box of an input that a block's windows cover, with its padding written out and the columns innermost."""

    def __init__(self, load: Load, update: Sequence[Expr], max_counts: Shape, column: Atom) -> None:
        """Plan the scratch for blocks in which each loop runs at most `max_counts` times.

        Floats that `update` only widens are widened once, as they are copied. `operand` is what the copy stands for.
        """
        self._load = load
        uses = [part for part in expr.walk(update) if load in part.args]
        self.operand = uses[0] if len(uses) == 1 and expr.is_op(uses[0], "arith.extf") else load
        self._order = sorted(range(len(load.shape)), key=lambda dim: column in poly.variables(load.index[dim]))
        self.scratch = Tensor(self.operand.type, self._lengths(max_counts))

    def _lengths(self, counts: Shape) -> Shape:
        last = poly.bind_loops(count - 1 for count in counts)
        return tuple(poly.substitute(poly.split_constant(self._load.index[dim])[1], last) + 1 for dim in self._order)

    def _corner(self, starts: Shape) -> list[Size]:
        return [poly.substitute(index, poly.bind_loops(starts)) for index in self._load.index]

    def copy(self, code: Code, lanes: int, starts: Shape, counts: Shape) -> None:
        load, counters = self._load, poly.counters(len(self._order))
        index = tuple(start + counters[self._order.index(dim)] for dim, start in enumerate(self._corner(starts)))
        (value,) = expr.replace([self.operand], {load: Load(load.tensor, load.shape, index, load.padding, ())})
        store = Store(self.scratch, poly.linearize(counters, self.scratch.shape), value)
        nest = Nest(self._lengths(counts), len(counters), (store,))
        write_copy(code, nest.coalesced(), lanes)

    def load(self, starts: Shape) -> Load:
        corner = self._corner(starts)
        return expr.load(self.scratch, self.scratch.shape, [self._load.index[dim] - corner[dim] for dim in self._order])


@dataclass(frozen=True)
class StagedPanels:
    """A block's columns of a contraction's operand, packed as weights are packed ahead of time."""

    sweep: Sweep
    loops: tuple[Atom, ...]  # the reduction loops that the operand depends on
    scratch: Tensor

    @staticmethod
    def of(operand: Expr, sizes: Shape, sweep: Sweep, panels: int) -> "StagedPanels":
        loops = tuple(sorted(loop for loop in operand.loops if loop.number > sweep.loop.number))
        return StagedPanels(
            sweep, loops, Tensor(operand.type, (panels, *(sizes[loop.number] for loop in loops), sweep.span))
        )

    def load(self, first_panel: Size) -> Load:
        panel, lane = poly.divide(self.sweep.loop.poly, self.sweep.span)
        return expr.load(
            self.scratch, self.scratch.shape, [panel - first_panel, *(loop.poly for loop in self.loops), lane]
        )

    def copy(self, code: Code, source: Expr, outer: dict[Atom, Size], first_panel: Size, last_panel: Size) -> None:
        if isinstance(source, Load):
            self._pack(code, source, outer, first_panel, last_panel)
        else:
            self.sweep.emit(
                code, lambda group: self._unpack(code, source, outer, first_panel, group), first_panel, last_panel
            )

    def _unpack(self, code: Code, source: Expr, outer: dict[Atom, Size], first_panel: Size, group: list[Lanes]) -> None:
        """Unpack one panel of narrow weights. The fields of a byte are written together, and so share a load."""
        store, sizes = Store(self.scratch, self.load(first_panel).offset, source), self.scratch.shape[1:-1]
        has_fields = bool(sizes) and poly.at_most(sizes[-1], MOST_FIELDS)
        rows = poly.estimate(sizes[-1]) if has_fields else 1

        def step(index: Shape) -> None:
            frame = TileFrame(rows, group, lambda row: outer | dict(zip(self.loops, (*index, row))))
            TileOperations(code, rows, frame.width, self.sweep.width).store(frame.stores([store]))

        code.each(sizes[: len(sizes) - has_fields], step)

    def _pack(self, code: Code, source: Load, outer: dict[Atom, Size], first_panel: Size, last_panel: Size) -> None:
        sizes = dict(zip(self.loops, self.scratch.shape[1:]))
        destination = self.load(first_panel).offset
        order = sorted(self.loops, key=lambda loop: -idioms.spacing(source, loop))
        run: list[Atom] = []  # the loops along which the source is contiguous
        while order and not source.padding and source.stride(order[-1]) == poly.product(sizes[loop] for loop in run):
            run.insert(0, order.pop())
        run_sizes, outer_sizes = ([sizes[loop] for loop in loops] for loops in (run, order))

        def move(group: list[Lanes], index: Shape, start: Size = 0, count: int = 1) -> None:
            """Copy one panel's columns at `count` positions of the run."""
            frame = TileFrame(count, group, lambda row: outer | dict(zip(order, index)))
            position = start + frame.row
            # The source's offset is linear in the position, even where that overruns the run's innermost loop.
            (value,) = expr.substitute([source], dict.fromkeys(run, 0) | dict.fromkeys(run[-1:], position))
            offset = poly.substitute(destination, dict(zip(run, poly.delinearize(position, run_sizes))))
            stores = frame.stores([Store(self.scratch, offset, value)])
            write_copy(code, Nest((count, frame.width), 2, tuple(stores)), self.sweep.width)

        def by_rows(index: Shape) -> None:
            self.sweep.emit(code, lambda group: move(group, index), first_panel, last_panel)

        def by_columns(group: list[Lanes], index: Shape) -> None:
            blocks, rest = poly.divide(poly.product(run_sizes), TRANSPOSED_ROWS)
            code.repeat(0, blocks, lambda block: move(group, index, block * TRANSPOSED_ROWS, TRANSPOSED_ROWS))
            code.repeat(0, rest, lambda row: move(group, index, blocks * TRANSPOSED_ROWS + row))

        def one_vector(first: Lanes, number: Size, index: Shape) -> None:
            by_columns([replace(first, start=first.start + number * first.width)], index)

        def panel(group: list[Lanes]) -> None:
            """A vector's columns at a time: those of a whole panel would fall in too few sets of the cache."""
            if len(group) > 1 and group[0].width == group[-1].width:
                code.each((len(group), *outer_sizes), lambda index: one_vector(group[0], index[0], index[1:]))
            else:
                code.each(tuple(outer_sizes), lambda index: by_columns(group, index))

        if run:
            self.sweep.emit(code, panel, first_panel, last_panel)
        else:
            code.each(tuple(outer_sizes), by_rows)
