"""Choose an attention's tiles: of all that fit the device, those that a simple model of it says are fastest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from stepwell.graph.many_blocks.parts import planned_extent
from stepwell.ir.analysis.attention import DOT, stored_operand
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr
from stepwell.targets.gpu.attention.loops import AttentionLoops
from stepwell.targets.gpu.contraction import tiles as model
from stepwell.targets.gpu.contraction.multipliers import Multiplier, Scalar, multipliers_for
from stepwell.targets.gpu.contraction.product import Operand, narrowest, operand_of
from stepwell.targets.gpu.contraction.staging import Layout
from stepwell.targets.gpu.description import LINE_BYTES, Gpu, power_of_two_above

KEY_STEPS = (8, 16, 32, 64, 128)
SOFTMAX_OPERATIONS = 8  # for each score
SPARE_REGISTERS = 48  # for addresses, peaks and totals
LANES_PER_CYCLE = 32 * model.SCHEDULERS


@dataclass(frozen=True)
class Operands:
    """An attention's operands as they go to shared memory. For both keys and values, the steps are along the depth."""

    query: Operand
    key: Operand
    value: Operand
    score: Expr  # a function of DOT, the product of this query and key
    multipliers: list[tuple[type[Multiplier], int]]

    @staticmethod
    def of(loops: AttentionLoops, gpu: Gpu) -> "Operands":
        attention, score = loops.attention, loops.attention.score
        query, key, value = map(narrowest, (attention.query, attention.key, attention.value))
        stored_query, stored_key = stored_operand(attention.query) or query, stored_operand(attention.key) or key
        common = stored_query.type if stored_query.type == stored_key.type else "f32"
        multipliers = multipliers_for(common, value.type, "f32", gpu)
        if multipliers[0][0] is not Scalar:
            # A matrix instruction takes the numbers as they are stored, so any scales move to the products.
            dot = _rescaled(attention.key, stored_key, _rescaled(attention.query, stored_query, DOT))
            query, key, (score,) = stored_query, stored_key, expr.replace([score], {DOT: dot})
        return Operands(
            operand_of(query, loops.queries, loops.features, gpu, along_depth=True),
            operand_of(key, loops.features, loops.keys, gpu),
            operand_of(value, loops.columns, loops.keys, gpu),
            score,
            multipliers,
        )


def _rescaled(factor: Expr, stored: Expr, product: Expr) -> Expr:
    """A product, scaled as a factor scales the element that it widens."""
    return expr.replace([factor], {expr.as_float(stored): product})[0]


@dataclass(frozen=True)
class AttentionTiles:
    """One way to tile an attention. Each group of a block's threads takes `rows` queries through `keys` in a step."""

    loops: AttentionLoops
    operands: Operands
    kind: type[Multiplier]
    rows: int
    groups: int
    keys: int

    @property
    def queries(self) -> int:
        return self.rows * self.groups

    @property
    def threads(self) -> int:
        return self.kind.threads * self.groups

    def _padded(self, size: poly.Size) -> int:
        """A count of features or of columns, filled up to whole instructions, swizzled panels, or threads' vectors."""
        count = poly.estimate(size)
        if self.kind is Scalar:
            unit = min(32, max(8, power_of_two_above(count)))
        else:
            unit = LINE_BYTES // self.operands.value.bytes if self.kind.is_async else 16
        return math.ceil(max(count, 1) / unit) * unit

    @cached_property
    def features(self) -> int:
        return self._padded(self.loops.features.count)

    @cached_property
    def scoring(self) -> Multiplier:
        return self.kind(self.rows, self.keys)

    @cached_property
    def mixing(self) -> Multiplier:
        return self.kind(self.rows, self._padded(self.loops.columns.count))

    @cached_property
    def staged(self) -> list[tuple[Operand, Layout]]:
        """The queries, the keys and the values, each with its tile."""
        operands = self.operands.query, self.operands.key, self.operands.value
        shapes = (self.queries, self.features), (self.features, self.keys), (self.mixing.columns, self.keys)
        return [(o, Layout(*shape, o.along_depth, o.bytes, self.kind.is_async)) for o, shape in zip(operands, shapes)]

    @property
    def weights(self) -> Layout:
        """The tile of the softmax's weights, for a multiplier that cannot take them from registers."""
        return Layout(self.queries, self.keys, True, 4, False)

    @property
    def shared_bytes(self) -> int:
        layouts = [layout for _, layout in self.staged] + [self.weights] * (not self.kind.takes_held)
        own_rows = self.rows * self.kind.row_sharers[0] // self.kind.threads  # which `combine_across` may pass on
        return sum(layout.count * layout.bytes for layout in layouts) + 4 * own_rows * self.threads

    def pieces(self, operand: Operand, layout: Layout) -> int:
        """How many vectors of a tile each thread copies."""
        return math.ceil(layout.extent * layout.depth / operand.width / self.threads)

    def registers(self, gpu: Gpu) -> int:
        scores = self.scoring.totals * (1 + len(expr.loads([self.operands.score])))  # each beside its masks
        # Keys and values are not copied at the same time.
        copies = max(self.pieces(operand, layout) * operand.registers(gpu) for operand, layout in self.staged[1:])
        fragments = self.mixing.operand_registers() // (1 if self.kind is Scalar else 4)  # which are used in turn
        return scores + self.mixing.totals + fragments + copies + SPARE_REGISTERS


def _candidates(loops: AttentionLoops, gpu: Gpu) -> Iterator[tuple[AttentionTiles, int]]:
    """Yield each tiling that fits the device, with the rate of its multiplier."""
    operands = Operands.of(loops, gpu)
    for kind, rate in operands.multipliers:
        heights, steps = sorted({rows for rows, _ in kind.shapes}), [n for n in KEY_STEPS if n >= kind.depths[0]]
        for rows, groups, keys in itertools.product(heights, (1, 2, 4, 8), steps):
            tiles = AttentionTiles(loops, operands, kind, rows, groups, keys)
            if (
                tiles.threads <= min(model.MOST_THREADS, gpu.most_threads)
                and tiles.shared_bytes <= gpu.shared_bytes
                and tiles.registers(gpu) <= gpu.registers
                and (not kind.is_async or tiles.mixing.columns <= kind.shapes[-1][1])
            ):
                yield tiles, rate


def _cycles(tiles: AttentionTiles, rate: int, gpu: Gpu) -> float:
    loops, scoring, mixing = tiles.loops, tiles.scoring, tiles.mixing
    blocks = poly.estimate(loops.heads.count) * math.ceil(planned_extent(loops.queries.count) / tiles.queries)
    steps, scores = math.ceil(planned_extent(loops.keys.count) / tiles.keys), tiles.queries * tiles.keys
    copied = sum(layout.extent * layout.depth * layout.bytes for _, layout in tiles.staged[1:])
    read = tiles.groups * (tiles.features * scoring.reads() + tiles.keys * mixing.reads()) * tiles.operands.key.bytes
    copying = sum(tiles.pieces(*pair) for pair in tiles.staged[1:]) * 6 * tiles.threads
    others = (scores * SOFTMAX_OPERATIONS + tiles.queries * mixing.columns + copying) / LANES_PER_CYCLE
    multiplying = scores * (tiles.features + mixing.columns) / rate
    busy = max(
        multiplying + others / (1 if tiles.kind is Scalar else 2),
        (copied + read) / model.SHARED_BYTES_PER_CYCLE,
        copied / model.GLOBAL_BYTES_PER_CYCLE,
    )
    alone = (multiplying + others) * max(1, LANES_PER_CYCLE / tiles.threads) + 4 * model.STEP_LATENCY
    each, together = model.occupancy(blocks, tiles.shared_bytes, tiles.threads * tiles.registers(gpu), gpu)
    return each / together * (steps * max(together * busy, alone, 2 * model.MEMORY_LATENCY) + 2 * model.MEMORY_LATENCY)


def ranked_tiles(loops: AttentionLoops, gpu: Gpu) -> list[AttentionTiles]:
    """Every tiling that fits the device, in the order of their modelled times."""
    ranked = sorted(_candidates(loops, gpu), key=lambda pair: (_cycles(pair[0], pair[1], gpu), pair[0].shared_bytes))
    return [tiles for tiles, _ in ranked]
