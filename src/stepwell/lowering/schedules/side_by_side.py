"""The schedule of several products of one row in one kernel. All have the same fields, those of register tiles."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.register_tiles import RegisterSchedule
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.register_tiles import RegisterFamily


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
    chains: Sequence[Sequence[Nest]]
    core: Core
    name = RegisterFamily.name

    def _families(self) -> list[list[RegisterFamily]]:
        return [[RegisterFamily(nest.coalesced(), self.core) for nest in chain] for chain in self.chains]

    def choose(self) -> dict[str, Field]:
        """The fields of the product whose blocks are the smallest."""
        choices = (family.choose() for chain in self._families() for family in chain)
        return min(choices, key=lambda fields: fields["block_columns"])

    def schedule(self, fields: Fields) -> SideBySideSchedule:
        return SideBySideSchedule([[family.schedule(fields) for family in chain] for chain in self._families()])
