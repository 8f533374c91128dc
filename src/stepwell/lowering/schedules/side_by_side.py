"""The schedule of several products of one row in one kernel.

All have the same fields: those of register tiles, but for `columns` and the fine pieces. Each product's tile is as wide
as its panels.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.ir.analysis.side_by_side import Projection
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.poly import Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.register_tiles import MOST_BLOCK, RegisterFamily

_NO_PIECES = {"piece_rows": MOST_BLOCK, "piece_columns": MOST_BLOCK}


class SideBySideSchedule:
    """The pieces of one chain follow those of another. A piece goes through the products of its chain in order."""

    def __init__(self, chains: Sequence[Sequence[RegisterSchedule]]) -> None:
        self._chains = chains
        self._starts = [0, *itertools.accumulate(poly.estimate(chain[0].tiles) for chain in chains)]
        self.tiles = self._starts[-1]
        self.scratch: list[Tensor] = [tensor for chain in chains for part in chain for tensor in part.scratch]

    def describe(self) -> dict[str, int]:
        return self._chains[0][0].describe()

    def emit(self, code: Code, first: Size, last: Size) -> None:
        for chain, (start, stop) in zip(self._chains, itertools.pairwise(self._starts)):
            own_first, own_last = (
                code.name(poly.minimum(poly.maximum(bound - start, 0), stop - start)) for bound in (first, last)
            )
            for part in chain:
                part.emit(code, own_first, own_last)


@dataclass(frozen=True)
class SideBySideFamily:
    chains: Sequence[Sequence[Projection]]
    core: Core
    name = "side-by-side"

    def _family(self, product: Projection) -> RegisterFamily:
        return RegisterFamily(product.nest.coalesced(), self.core)

    def choose(self) -> dict[str, Field]:
        """The fields of the product whose blocks are the smallest."""
        choices = (self._family(product).choose() for chain in self.chains for product in chain)
        smallest = min(choices, key=lambda fields: fields["block_columns"])
        return {name: value for name, value in smallest.items() if name not in ("columns", *_NO_PIECES)}

    def schedule(self, fields: Fields) -> SideBySideSchedule:
        def scheduled(product: Projection) -> RegisterSchedule:
            with fields.fixing(columns=product.width, **_NO_PIECES):
                return self._family(product).schedule(fields)

        return SideBySideSchedule([list(map(scheduled, chain)) for chain in self.chains])
