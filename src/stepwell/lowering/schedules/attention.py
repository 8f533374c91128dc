"""The schedule of an attention: the register tile of its two products, and its blocks of queries and keys."""

import math
from dataclasses import dataclass

from stepwell.ir.analysis.attention import Attention
from stepwell.ir.analysis.dots import BF16, LEAST_SPEED, Operands, ProductShape
from stepwell.ir.loops import poly
from stepwell.lowering.description import Core
from stepwell.lowering.emit.attention import RUN, AttentionSchedule, AttentionTiles
from stepwell.lowering.multipliers.matching import fitting_multipliers
from stepwell.lowering.multipliers.multiplier import NO_MULTIPLIER, Multiplier
from stepwell.lowering.schedules.choose_tiling import even_block, register_tile
from stepwell.lowering.schedules.fields import Field, Fields
from stepwell.lowering.schedules.register_tiles import checked_multiplier, checked_tile

MOST_DEFAULT_QUERIES = 256  # that share a copy of the keys and values
LEAST_DEFAULT_QUERIES = 64  # with fewer, that copy costs more than a few per cent
ENOUGH_BLOCKS = 12  # of queries, for a few threads
MOST_DEFAULT_KEYS = 128  # a panel's scores then take a quarter of L1, and its two products pay for the rescaling
LARGEST_BLOCK = 4096  # that a schedule may ask for: a mask's copy holds a block of keys by a block of queries
_F32 = Operands("f32", "f32", "f32")


@dataclass(frozen=True)
class AttentionFamily:
    attention: Attention
    core: Core
    name = "attention"

    def _multipliers(self, lanes: int) -> dict[str, Multiplier | None]:
        """The choices, with the fastest first. Those for bf16 also round the softmax's weights to it."""
        attention = self.attention
        choices = fitting_multipliers(self.core, _F32, lanes)
        if not attention.is_in_bf16:
            return choices
        keys = min(poly.estimate(attention.nest.sizes[-1]), MOST_DEFAULT_KEYS)
        shape = ProductShape(keys, keys, math.ceil(attention.features / 2), RUN)
        narrow = {name: each for name, each in fitting_multipliers(self.core, BF16, lanes, shape).items() if each}
        return {name: each for name, each in narrow.items() if each.speed(shape) >= LEAST_SPEED} | choices | narrow

    def choose(self) -> dict[str, Field]:
        attention, lanes = self.attention, self.core.lanes("f32")
        sizes = attention.nest.sizes
        query_count, key_count = attention.query_count, sizes[-1]
        height, vectors = register_tile(self.core, MOST_DEFAULT_KEYS, query_count, "f32", False, pads_columns=True)
        multiplier = next(iter(self._multipliers(lanes).values()))
        if multiplier and multiplier.tile:
            height, vectors = multiplier.tile[0], min(multiplier.tile[1], math.ceil(poly.estimate(query_count) / lanes))
        width, rows = lanes * vectors, _rows_of_tile(height, multiplier)
        heads = poly.estimate(poly.product(sizes[number] for number in attention.batch_loops))
        queries, keys = (size if isinstance(size, int) else 4 * MOST_DEFAULT_KEYS for size in (query_count, key_count))
        max_queries = min(max(queries * heads // ENOUGH_BLOCKS, LEAST_DEFAULT_QUERIES), MOST_DEFAULT_QUERIES)
        max_queries = max_queries if isinstance(query_count, int) else LEAST_DEFAULT_QUERIES
        return {
            "rows": height,
            "columns": width,
            "lanes": lanes,
            "queries": even_block(math.ceil(queries / width), max_queries // width) * width,
            "keys": math.ceil(even_block(keys, MOST_DEFAULT_KEYS) / rows) * rows,
            "multiplier": multiplier.name if multiplier else NO_MULTIPLIER,
        }

    def schedule(self, fields: Fields) -> AttentionSchedule:
        multiplier = checked_multiplier(fields, self._multipliers(fields.lanes(self.core)))
        height, lanes, vectors = checked_tile(fields, self.core, multiplier)
        height = _rows_of_tile(height, multiplier)
        queries, keys = (fields.integer(name, 1, LARGEST_BLOCK) for name in ("queries", "keys"))
        tiles = AttentionTiles(
            height,
            lanes,
            vectors,
            query_block=max(1, queries // (lanes * vectors)) * lanes * vectors,
            key_block=max(1, keys // height) * height,
            multiplier=multiplier,
        )
        return AttentionSchedule(self.attention, tiles, self.core)


def _rows_of_tile(height: int, multiplier: Multiplier | None) -> int:
    """The field `rows` counts those of one strip, for a multiplier that takes two."""
    return 2 * height if multiplier and multiplier.has_strips else height
