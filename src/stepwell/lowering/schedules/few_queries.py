"""The schedule of an attention with few queries: how many of them, and of a value's vectors, stay in registers."""

import math
from dataclasses import dataclass

from stepwell.ir.analysis.attention import Attention
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.lowering.description import Core
from stepwell.lowering.emit.few_queries import FewQuerySchedule, FewQueryTiles
from stepwell.lowering.schedules.choose_tiling import even_block
from stepwell.lowering.schedules.fields import LANE_COUNTS, Field, Fields
from stepwell.lowering.schedules.register_tiles import MOST_TILE_ROWS, checked_tile

MOST_DEFAULT_ROWS = 4  # with more, each key that is loaded gains little, and the accumulators must be fewer keys wide
KEY_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class FewQueryFamily:
    attention: Attention
    outputs: set[Tensor]
    core: Core
    name = "few-queries"

    @property
    def _rows(self) -> int:
        return poly.estimate(self.attention.query_count)

    def choose(self) -> dict[str, Field]:
        attention, height = self.attention, even_block(self._rows, MOST_DEFAULT_ROWS)
        lanes = max(count for count in LANE_COUNTS if count <= min(self.core.lanes("f32"), attention.features))
        vectors = math.ceil(poly.estimate(attention.nest.sizes[attention.value_loop]) / lanes)
        per_row = max(1, self.core.registers // 2 // height)  # accumulators take half of the registers
        return {
            "rows": height,
            "columns": lanes * even_block(vectors, per_row),
            "lanes": lanes,
            "keys": max(count for count in KEY_COUNTS if count <= min(per_row, lanes)),
            "prefetch": True,
        }

    def schedule(self, fields: Fields) -> FewQuerySchedule:
        height, lanes, vectors = checked_tile(fields, self.core, None, min(self._rows, MOST_TILE_ROWS))
        fields.choice("lanes", LANE_COUNTS, "the lanes are added up in halves")
        keys = fields.choice("keys", [n for n in reversed(KEY_COUNTS) if n <= lanes], "their scores fill one vector")
        tiles = FewQueryTiles(height, lanes, vectors, keys, fields.flag("prefetch"))
        return FewQuerySchedule(self.attention, self.outputs, tiles, self.core)
