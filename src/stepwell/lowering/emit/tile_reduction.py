"""Emit the reduction loops of one register tile, as `vector.contract`s where it has a multiplier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from stepwell.errors import CompileError
from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import stacked, unstacked, with_lanes
from stepwell.lowering.emit.accumulate import Accumulation, Blocking
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer
from stepwell.lowering.multipliers.contracts import write_contract
from stepwell.lowering.multipliers.fma import FMA
from stepwell.lowering.multipliers.matching import Product, product_in
from stepwell.lowering.multipliers.multiplier import Multiplier


@dataclass(frozen=True)
class RegisterTile:
    """Some rows of results by some vectors. Lists of its values go row by row, and vector by vector within each."""

    rows: Sequence[dict[Atom, Size]]  # the counters of each
    vectors: Sequence[Lanes]

    def points(self, totals: Sequence[Value] = (), counters: dict[Atom, Size] | None = None) -> list[Point]:
        """Each vector of each row, with its share of the totals as its accumulators, and with further counters."""
        cells = [(row, lanes) for row in self.rows for lanes in self.vectors]
        count = len(totals) // len(cells)
        return [
            Point(row | (counters or {}), lanes, tuple(totals[number * count : (number + 1) * count]))
            for number, (row, lanes) in enumerate(cells)
        ]

    def evaluate(self, code: Code, expressions: Sequence[Expr], totals: Sequence[Value] = ()) -> list[Value]:
        vectorizer = Vectorizer(code)
        return [vectorizer.vector(expression, point) for point in self.points(totals) for expression in expressions]


@dataclass(frozen=True)
class TileReduction:
    """The loops that update a tile's totals. For a multiplier, a short last vector is filled up with zeros."""

    tile: RegisterTile
    loops: dict[Atom, Size]  # each reduction loop's counter, with its size
    update: tuple[Expr, ...]
    multiplier: Multiplier | None = None
    unroll: int = 1  # the most steps in one loop body
    blocking: Blocking | None = None
    # Rewrites the update where no multiplier takes it.
    as_arithmetic: Callable[[Expr], Expr] = lambda update: update
    # Is told the counters of the steps in each loop body, before they are emitted.
    before_steps: Callable[[Sequence[dict[Atom, Size]]], None] = lambda steps: None

    @cached_property
    def _words(self) -> int:
        """How many iterations of the innermost loop the multiplier takes in one step."""
        return words_per_step(self.multiplier, tuple(self.loops.values()))

    @cached_property
    def _lanes(self) -> int:
        """The lanes of the multiplier's vectors, or 0 if it does not take this tile."""
        widths, multiplier = [lanes.width for lanes in self.tile.vectors], self.multiplier
        if multiplier in FMA and widths[0] != widths[-1]:
            return 0  # ordinary arithmetic is FMA too, and needs no lanes added to the short vector
        lanes = max(widths[0], multiplier.lanes or 0) if multiplier and self._words else 0
        return lanes if multiplier and lanes > 1 and multiplier.takes(multiplier.operands, lanes) else 0

    def emit(self, code: Code, totals: list[Value]) -> list[Value]:
        """Return the totals after all the steps."""
        multiplier, rows = self.multiplier, self.tile.rows
        row_loops = {loop for loop in rows[0] if any(row[loop] != rows[0][loop] for row in rows)}
        product = product_in(self.update, row_loops, self.tile.vectors[0].loop)
        if multiplier and (not product or product.types != multiplier.operands):
            raise CompileError(f"the multiplier {multiplier.name!r} does not take this tile's product")
        arithmetic = [self.as_arithmetic(update) for update in self.update]

        words, sizes, blocking = self._words if self._lanes else 1, list(self.loops.values()), self.blocking
        if words > 1:
            sizes[-1] //= words
            blocking = blocking and replace(blocking, terms=blocking.terms // words)

        def iterations(position: Shape) -> list[dict[Atom, Size]]:
            """The counters for each word of one step."""
            each = [(*position[:-1], position[-1] * words + word) for word in range(words)] if words > 1 else [position]
            return [dict(zip(self.loops, counters)) for counters in each]

        def step(positions: Sequence[Shape], values: list[Value]) -> list[Value]:
            steps, vectorizer = list(map(iterations, positions)), Vectorizer(code)
            self.before_steps([counters for each in steps for counters in each])
            for each in steps:
                if self._lanes and multiplier and product:
                    values = [write_contract(multiplier, values[0], *self._operands(vectorizer, product, each))]
                else:
                    points = self.tile.points(values, each[0])
                    values = [vectorizer.vector(update, point) for point in points for update in arithmetic]
            return values

        carrying = {"pack": self._pack, "unpack": self._unpack} if self._lanes else {}
        return Accumulation(code, step, self.unroll, blocking, **carrying).run(tuple(sizes), totals)

    def _operands(
        self, vectorizer: Vectorizer, product: Product, words: Sequence[dict[Atom, Size]]
    ) -> tuple[list[Value], list[Value]]:
        """The operands of one of the multiplier's steps, given the counters for each of its words."""
        tile, first = self.tile, words[0]
        if len(words) == 1:
            lhs = [vectorizer.scalar(product.lhs, Point(row | first, tile.vectors[0])) for row in tile.rows]
        else:
            innermost = list(self.loops)[-1]
            along = Lanes(innermost, first[innermost], len(words))
            lhs = [vectorizer.vector(product.lhs, Point(row | first, along)) for row in tile.rows]
        points = (Point(tile.rows[0] | counters, lanes) for counters in words for lanes in tile.vectors)
        return lhs, [with_lanes(vectorizer.vector(product.rhs, point), self._lanes) for point in points]

    def _pack(self, totals: list[Value]) -> list[Value]:
        """What the loops carry for a multiplier: all the totals as one vector."""
        whole = {total: with_lanes(total, self._lanes) for total in totals}
        return [stacked([whole[total] for total in totals], [len(self.tile.rows), len(self.tile.vectors)])]

    def _unpack(self, carried: list[Value]) -> list[Value]:
        return [with_lanes(total, point.lanes.width) for total, point in zip(unstacked(carried[0]), self.tile.points())]


def words_per_step(multiplier: Multiplier | None, sizes: Shape) -> int:
    """How many iterations of the last of some reduction loops a multiplier takes at once, or 0 if it takes none."""
    return multiplier.words(sizes[-1] if sizes and isinstance(sizes[-1], int) else 0) if multiplier else 1
