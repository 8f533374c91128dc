"""The shared expansions of the operations that linalg cannot express, as loops on tensors.

Each works on operands viewed as `[outer, length, inner]`, along the middle dimension.
"""

from collections.abc import Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Tensor
from stepwell.ir.loops.function import IN_PLACE, Opaque
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.kernel import CpuSchedule
from stepwell.lowering.emit.pieces import Runs

MOST_PARTS = 16  # of a scatter's result: each part's thread reads all the positions
UPDATE_COST = 64  # of finding a row and missing it in the cache, in elements that could be copied meanwhile


class _Expansion:
    scratch: Sequence[Tensor] = ()

    def __init__(self, node: Opaque, core: Core) -> None:
        self.node, self.core = node, core
        self.source, self.result = node.operands[0].tensor, node.results[0]
        self.outer, self.length, self.inner = node.operands[0].shape

    def describe(self) -> dict[str, int]:
        return {}

    def run(self, tensor: Tensor, start: Size) -> Expr:
        """A load of consecutive elements from `start`, one for each iteration of a line."""
        return expr.load(tensor, [tensor.count], [start + poly.loop(0).poly])

    def write_line(self, code: Code, start: Size, count: Size, value: Expr) -> None:
        Lines.of(Nest((count,), 1, (Store(self.result, start + poly.loop(0).poly, value),)), self.core).emit(code)

    def combined(self, old: Expr, new: Expr) -> Expr:
        name = self.node.attributes["combiner"].value
        return expr.apply(name, old, new) if name else new


class ScanSchedule(_Expansion):
    """A piece is one index of the outer dimension, whose lines are combined one after another."""

    @property
    def tiles(self) -> Size:
        return self.outer

    def emit(self, code: Code, first: Size, last: Size) -> None:
        def line(outer: Size, position: Size, is_first: bool) -> None:
            start = (outer * self.length + position) * self.inner
            term = self.run(self.source, start)
            self.write_line(
                code,
                start,
                self.inner,
                term if is_first else self.combined(self.run(self.result, start - self.inner), term),
            )

        def scan(outer: Size) -> None:
            code.when_less(0, self.length, lambda: line(outer, 0, True))
            code.repeat(1, self.length, lambda position: line(outer, position, False))

        code.repeat(first, last, scan)


class ScatterSchedule(_Expansion, CpuSchedule):
    """A piece owns some shares of the result's rows: it copies them if need be, and applies their updates in order."""

    def __init__(self, node: Opaque, core: Core, work_per_piece: int) -> None:
        super().__init__(node, core)
        _, count, lanes = node.operands[1].shape
        copied = 0 if IN_PLACE in node.attributes else self.length
        by_rows = lanes == 1 and poly.estimate(self.inner) >= core.lanes("f32")
        most_rows = count if copied == 0 and isinstance(count, int) else self.length
        work = poly.estimate(most_rows * self.inner) // work_per_piece
        self._parts = max(1, min(MOST_PARTS // max(1, poly.estimate(self.outer)), work)) if by_rows else 1
        cost = count * lanes * UPDATE_COST + (count + copied) * self.inner
        self._runs = Runs(self.outer * self._parts, cost, work_per_piece)
        self.tiles, self.fine_tiles = self._runs.tiles, self._runs.fine_tiles

    def emit(self, code: Code, first: Size, last: Size) -> None:
        _, where, updates = self.node.operands
        share, (_, count, lanes) = poly.ceil_div(self.length, self._parts), where.shape

        def own_share(number: Size) -> None:
            outer, part = map(code.name, poly.divide(number, self._parts))
            top = code.name(poly.minimum(part * share, self.length))
            rows = code.name(poly.maximum(poly.minimum(share, self.length - top), 0))
            start = (outer * self.length + top) * self.inner
            if IN_PLACE not in self.node.attributes:
                self.write_line(code, start, rows * self.inner, self.run(self.source, start))

            def update(index: poly.Shape) -> None:
                step, lane = index
                found = code.read(
                    where.tensor, poly.linearize((0 if where.shape[0] == 1 else outer, step, lane), where.shape)
                )
                row = code.as_index(found, -(2**63)) - top
                target = start + row * self.inner + lane
                value = self.combined(
                    self.run(self.result, target),
                    self.run(updates.tensor, poly.linearize((outer, step, lane), updates.shape)),
                )
                code.when(
                    code.in_bounds(row, rows),
                    lambda: self.write_line(code, target, self.inner if lanes == 1 else 1, value),
                )

            code.each((count, lanes), update)

        self._runs.emit(code, first, last, own_share)
