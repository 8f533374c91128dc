"""Copy the part of an operand that one block of a reduction reads into scratch, in a form that is faster to read."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Load, Tensor
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.vectorizer import TRANSPOSED_ROWS, Lanes, Point, Vectorizer


class StagedWindow:
    """The box of an input that a block's windows cover, with its padding written out and the columns innermost."""

    def __init__(self, load: Load, most: Shape, column: Atom) -> None:
        """`most` is the greatest number of iterations that each loop has in a block."""
        self._load = load
        self._order = sorted(range(len(load.shape)), key=lambda dim: column in poly.variables(load.index[dim]))
        self.scratch = Tensor(load.type, self._lengths(most))

    def _lengths(self, counts: Shape) -> Shape:
        last = poly.bind_loops(count - 1 for count in counts)
        return tuple(poly.substitute(poly.split_constant(self._load.index[dim])[1], last) + 1 for dim in self._order)

    def _corner(self, starts: Shape) -> list[Size]:
        return [poly.substitute(index, poly.bind_loops(starts)) for index in self._load.index]

    def copy(self, code: Code, core: Core, starts: Shape, counts: Shape) -> None:
        load, counters = self._load, poly.counters(len(self._order))
        index = tuple(start + counters[self._order.index(dim)] for dim, start in enumerate(self._corner(starts)))
        store = Store(
            self.scratch,
            poly.linearize(counters, self.scratch.shape),
            Load(load.tensor, load.shape, index, load.padding, ()),
        )
        nest = Nest(self._lengths(counts), len(counters), (store,))
        Lines.of(nest.coalesced(), core).emit(code)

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
    def of(load: Load, sizes: Shape, sweep: Sweep, panels: int) -> "StagedPanels":
        loops = tuple(sorted(loop for loop in load.loops if loop.number > sweep.loop.number))
        return StagedPanels(
            sweep, loops, Tensor(load.type, (panels, *(sizes[loop.number] for loop in loops), sweep.span))
        )

    def load(self, first_panel: Size) -> Load:
        panel, lane = poly.divide(self.sweep.loop.poly, self.sweep.span)
        return expr.load(
            self.scratch, self.scratch.shape, [panel - first_panel, *(loop.poly for loop in self.loops), lane]
        )

    def copy(self, code: Code, source: Load, outer: dict[Atom, Size], first_panel: Size, last_panel: Size) -> None:
        sizes = dict(zip(self.loops, self.scratch.shape[1:]))
        destination = self.load(first_panel).offset
        order = sorted(self.loops, key=lambda loop: -idioms.spacing(source, loop))

        def by_rows(index: Shape) -> None:
            def body(group: list[Lanes]) -> None:
                points = [Point(outer | dict(zip(order, index)), lanes) for lanes in group]
                Vectorizer(code).store([Store(self.scratch, destination, source)], points)

            self.sweep.emit(code, body, first_panel, last_panel)

        run: list[Atom] = []  # the loops along which the source is contiguous
        while order and not source.padding and source.stride(order[-1]) == poly.product(sizes[loop] for loop in run):
            run.insert(0, order.pop())
        if not run:
            code.each(tuple(sizes[loop] for loop in order), by_rows)
            return

        def move(group: list[Lanes], index: Shape, positions: Sequence[Size]) -> None:
            fixed = outer | dict(zip(order, index))
            vectorizer = Vectorizer(code)
            for lanes in group:
                points = [Point(fixed | dict.fromkeys(run, 0) | {run[-1]: position}, lanes) for position in positions]
                vectorizer.transpose(source, points)
                for position, point in zip(positions, points):
                    target = Point(
                        fixed | dict(zip(run, poly.delinearize(position, [sizes[loop] for loop in run]))), lanes
                    )
                    code.write(
                        self.scratch,
                        target.at(destination),
                        vectorizer.vector(source, point),
                        lanes.width,
                        vectorizer.mask(lanes),
                    )

        def by_columns(group: list[Lanes], index: Shape) -> None:
            blocks, rest = poly.divide(poly.product(sizes[loop] for loop in run), TRANSPOSED_ROWS)
            code.repeat(
                0, blocks, lambda i: move(group, index, [i * TRANSPOSED_ROWS + row for row in range(TRANSPOSED_ROWS)])
            )
            code.repeat(0, rest, lambda i: move(group, index, [blocks * TRANSPOSED_ROWS + i]))

        outer_sizes = tuple(sizes[loop] for loop in order)
        self.sweep.emit(
            code, lambda group: code.each(outer_sizes, lambda index: by_columns(group, index)), first_panel, last_panel
        )
