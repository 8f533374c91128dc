"""The families that work along lines of memory: elementwise kernels, rows, scans, scatters, sorts and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import RANK, SCAN, SCATTER, SORT, Opaque
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.expansions import ScanSchedule, ScatterSchedule
from stepwell.lowering.emit.kernel import Schedule
from stepwell.lowering.emit.ordering import RankSchedule, SortSchedule
from stepwell.lowering.emit.rows import ElementwiseSchedule, RowSchedule, split_rows
from stepwell.lowering.schedules.fields import Field, Fields

MOST_WORK = 1 << 40


def _default_fields(core: Core) -> dict[str, Field]:
    return {"lanes": core.lanes("f32"), "work_per_piece": core.least_tile_work}


def _with_lanes(core: Core, fields: Fields) -> Core:
    """The field counts lanes of 32 bits. A type of 64 bits gets half as many."""
    return replace(core, vector_bytes=4 * fields.lanes(core))


def _work_per_piece(fields: Fields) -> int:
    return fields.integer("work_per_piece", 1, MOST_WORK)


@dataclass(frozen=True)
class ElementwiseFamily:
    nest: Nest
    core: Core
    name = "elementwise"

    def choose(self) -> dict[str, Field]:
        return _default_fields(self.core)

    def schedule(self, fields: Fields) -> Schedule:
        return ElementwiseSchedule(Lines.of(self.nest, _with_lanes(self.core, fields)), _work_per_piece(fields))


@dataclass(frozen=True)
class RowFamily:
    nests: Sequence[Nest]
    rows: Size
    outputs: set[Tensor]
    core: Core
    name = "rows"

    def choose(self) -> dict[str, Field]:
        return _default_fields(self.core)

    def schedule(self, fields: Fields) -> Schedule:
        core = _with_lanes(self.core, fields)
        return RowSchedule(split_rows(self.nests, self.rows, self.outputs), core, _work_per_piece(fields))


@dataclass(frozen=True)
class OpaqueFamily:
    """A kernel that is one of the operations which linalg cannot express. Sorts and ranks have nothing to choose."""

    node: Opaque
    core: Core

    @property
    def name(self) -> str:
        return self.node.name.removeprefix("stepwell.")

    def choose(self) -> dict[str, Field]:
        if self.node.name == SCATTER:
            return _default_fields(self.core)
        return {"lanes": self.core.lanes("f32")} if self.node.name == SCAN else {}

    def schedule(self, fields: Fields) -> Schedule:
        if self.node.name == SCATTER:
            return ScatterSchedule(self.node, _with_lanes(self.core, fields), _work_per_piece(fields))
        if self.node.name == SCAN:
            return ScanSchedule(self.node, _with_lanes(self.core, fields))
        return SortSchedule(self.node) if self.node.name == SORT else RankSchedule(self.node)


def opaque_family(node: Opaque, core: Core) -> OpaqueFamily:
    if node.name not in (SCAN, SCATTER, SORT, RANK):
        raise UnsupportedError(f"`{node.name}` is not an operation that a kernel can hold")
    return OpaqueFamily(node, core)
