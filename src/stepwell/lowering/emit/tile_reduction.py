"""Emit the reduction loops of one register tile, as `vector.contract`s where it has a multiplier."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from stepwell.lowering.multipliers.matching import product_in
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
    def _lanes(self) -> int:
        """The lanes of the multiplier's vectors, or 0 if it does not take this tile."""
        widths, multiplier = [lanes.width for lanes in self.tile.vectors], self.multiplier
        if multiplier in FMA and widths[0] != widths[-1]:
            return 0  # ordinary arithmetic is FMA too, and needs no lanes added to the short vector
        lanes = max(widths[0], multiplier.lanes or 0) if multiplier else 0
        return lanes if multiplier and lanes > 1 and multiplier.takes(multiplier.operands, lanes) else 0

    def emit(self, code: Code, totals: list[Value]) -> list[Value]:
        """Return the totals after all the steps."""
        multiplier, rows, count = self.multiplier, self.tile.rows, len(self.tile.vectors)
        row_loops = {loop for loop in rows[0] if any(row[loop] != rows[0][loop] for row in rows)}
        product = product_in(self.update, row_loops, self.tile.vectors[0].loop)
        if multiplier and (not product or product.types != multiplier.operands):
            raise CompileError(f"the multiplier {multiplier.name!r} does not take this tile's product")
        arithmetic = [self.as_arithmetic(update) for update in self.update]

        def step(positions: Sequence[Shape], values: list[Value]) -> list[Value]:
            steps, vectorizer = [dict(zip(self.loops, position)) for position in positions], Vectorizer(code)
            self.before_steps(steps)
            for counters in steps:
                if self._lanes and multiplier and product:
                    points = self.tile.points((), counters)
                    lhs = [vectorizer.scalar(product.lhs, point) for point in points[::count]]
                    rhs = [with_lanes(vectorizer.vector(product.rhs, point), self._lanes) for point in points[:count]]
                    values = [write_contract(multiplier, values[0], lhs, rhs)]
                else:
                    points = self.tile.points(values, counters)
                    values = [vectorizer.vector(update, point) for point in points for update in arithmetic]
            return values

        carrying = {"pack": self._pack, "unpack": self._unpack} if self._lanes else {}
        return Accumulation(code, step, self.unroll, self.blocking, **carrying).run(tuple(self.loops.values()), totals)

    def _pack(self, totals: list[Value]) -> list[Value]:
        """What the loops carry for a multiplier: all the totals as one vector."""
        whole = {total: with_lanes(total, self._lanes) for total in totals}
        return [stacked([whole[total] for total in totals], [len(self.tile.rows), len(self.tile.vectors)])]

    def _unpack(self, carried: list[Value]) -> list[Value]:
        return [with_lanes(total, point.lanes.width) for total, point in zip(unstacked(carried[0]), self.tile.points())]
