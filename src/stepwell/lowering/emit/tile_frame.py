"""Where a register tile lies in its kernel's loops."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr
from stepwell.ir.loops.nest import Store
from stepwell.ir.loops.poly import Atom, Size
from stepwell.lowering.emit.vectorizer import Lanes


class TileFrame:
    """Restates a kernel's expressions over a tile's own loops: its rows, its columns, and any that follow."""

    def __init__(self, height: int, vectors: Sequence[Lanes], counters_at: Callable[[Size], dict[Atom, Size]]) -> None:
        """`counters_at` gives the kernel's counters, but for the column's, at a row of the tile."""
        first = vectors[0]
        self.height = height
        self.width: Size = sum(lanes.width for lanes in vectors) if first.live is None else first.live
        # While they are substituted, the row and the column have bounds, so that quotients by a panel's width fold.
        row, column = (poly.bounded_variable(0, poly.interval(size)[1] - 1) for size in (height, self.width))
        self.row = row.poly
        self._counters = counters_at(self.row) | {first.loop: first.start + column.poly}
        self._own = {row: poly.loop(0).poly, column: poly.loop(1).poly}

    def expressions(self, roots: Sequence[Expr], others: dict[Atom, Size] | None = None) -> tuple[Expr, ...]:
        """`others` has the counters of further loops, such as those of a reduction."""
        return expr.substitute(expr.substitute(roots, self._counters | (others or {})), self._own)

    def stores(self, stores: Sequence[Store]) -> list[Store]:
        values = self.expressions([store.value for store in stores])
        offsets = (poly.substitute(poly.substitute(store.offset, self._counters), self._own) for store in stores)
        return [replace(store, offset=offset, value=value) for store, offset, value in zip(stores, offsets, values)]
