"""The schedule of an attention: the register tile of its two products, and its blocks of queries and keys."""

import math
from dataclasses import dataclass

from stepwell.ir.analysis.attention import Attention
from stepwell.ir.analysis.dots import Operands
from stepwell.ir.loops import poly
from stepwell.lowering.description import Core
from stepwell.lowering.emit.attention import AttentionSchedule, AttentionTiles
from stepwell.lowering.multipliers.matching import fitting_multipliers
from stepwell.lowering.schedules.choose_tiling import ENOUGH_PIECES, even_block, register_tile
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.register_tiles import checked_tile

MOST_DEFAULT_QUERIES = 256  # that share a copy of the keys and values
LEAST_DEFAULT_QUERIES = 64  # with fewer, that copy costs more than a few per cent
MOST_DEFAULT_KEYS = 128  # a panel's scores then take a quarter of L1, and its two products pay for the rescaling
LARGEST_BLOCK = 4096  # that a schedule may ask for: a mask's copy holds a block of keys by a block of queries
_F32 = Operands("f32", "f32", "f32")


@dataclass(frozen=True)
class AttentionFamily:
    attention: Attention
    core: Core
    name = "attention"

    def choose(self) -> dict[str, Field]:
        attention, lanes = self.attention, self.core.lanes("f32")
        sizes = attention.nest.sizes
        query_count, key_count = sizes[attention.query_loop], sizes[-1]
        height, vectors = register_tile(self.core, MOST_DEFAULT_KEYS, query_count, "f32", False)
        width = lanes * vectors
        heads = poly.estimate(poly.product(sizes[number] for number in attention.batch_loops))
        queries, keys = (size if isinstance(size, int) else 4 * MOST_DEFAULT_KEYS for size in (query_count, key_count))
        max_queries = min(max(queries * heads // (2 * ENOUGH_PIECES), LEAST_DEFAULT_QUERIES), MOST_DEFAULT_QUERIES)
        max_queries = max_queries if isinstance(query_count, int) else LEAST_DEFAULT_QUERIES
        return {
            "rows": height,
            "columns": width,
            "lanes": lanes,
            "queries": even_block(math.ceil(queries / width), max_queries // width) * width,
            "keys": math.ceil(even_block(keys, MOST_DEFAULT_KEYS) / height) * height,
            "multiplier": next(iter(fitting_multipliers(self.core, _F32, lanes))),
        }

    def schedule(self, fields: Fields) -> AttentionSchedule:
        height, lanes, vectors = checked_tile(fields, self.core)
        queries, keys = (fields.integer(name, 1, LARGEST_BLOCK) for name in ("queries", "keys"))
        multipliers = fitting_multipliers(self.core, _F32, lanes)
        tiles = AttentionTiles(
            height,
            lanes,
            vectors,
            query_block=max(1, queries // (lanes * vectors)) * lanes * vectors,
            key_block=max(1, keys // height) * height,
            multiplier=multipliers[fields.choice("multiplier", list(multipliers))],
        )
        return AttentionSchedule(self.attention, tiles, self.core)
