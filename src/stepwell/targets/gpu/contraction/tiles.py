"""Choose a contraction's tiles: of all that fit the device, those that a simple model of it says are fastest."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from stepwell.graph.many_blocks.parts import planned_extent
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import byte_width
from stepwell.lowering.schedules.fields import Field
from stepwell.targets.gpu.contraction.multipliers import Multiplier, multipliers_for
from stepwell.targets.gpu.contraction.product import Product
from stepwell.targets.gpu.contraction.staging import Layout
from stepwell.targets.gpu.description import Gpu

LONGEST_SUM = 8192  # terms that are added in a row; longer sums take a second set of registers
MOST_THREADS = 256  # in a block, so that each can have all the registers that it may
RESULT_PADDING = 8  # elements, which put the rows that a subgroup writes at once into different banks
SPARE_REGISTERS = 56  # for addresses, and the assembler's own scheduling

# The model of a multiprocessor, whose times are in cycles.
SHARED_BYTES_PER_CYCLE = 128
GLOBAL_BYTES_PER_CYCLE = 40
MEMORY_LATENCY = 500
STEP_LATENCY = 100  # a barrier, and the first read after it
SCHEDULERS = 4
REGISTER_FILE = 65536


@dataclass(frozen=True)
class Tiles:
    """One way to tile a product.

    A block's groups of threads lie `down` by `across` its tile, and `slices` of them share each step's depth.
    """

    product: Product
    multiplier: Multiplier
    down: int
    across: int
    slices: int
    slice_depth: int
    stages: int  # steps that shared memory holds

    @property
    def rows(self) -> int:
        return self.multiplier.rows * self.down

    @property
    def columns(self) -> int:
        return self.multiplier.columns * self.across

    @property
    def depth(self) -> int:
        return self.slice_depth * self.slices

    @property
    def threads(self) -> int:
        return self.multiplier.threads * self.down * self.across * self.slices

    @cached_property
    def fields(self) -> dict[str, Field]:
        names = ("rows", "columns", "depth", "stages", "down", "across", "slices")
        return {"multiplier": self.multiplier.name, **{name: getattr(self, name) for name in names}}

    @property
    def ahead(self) -> int:
        """How many steps are copied while one is multiplied."""
        return self.stages - 1 - self.multiplier.is_async

    @property
    def is_long(self) -> bool:
        return not poly.at_most(self.product.depth.count, LONGEST_SUM * self.slices) and self.product.type == "f32"

    @cached_property
    def layouts(self) -> list[Layout]:
        operands = ((self.product.left, self.rows), (self.product.right, self.columns))
        return [Layout(extent, self.depth, o.along_depth, o.bytes, self.multiplier.is_async) for o, extent in operands]

    @property
    def shared_bytes(self) -> int:
        """The shared memory that a block needs. The results take the operands' place in it."""
        results = self.slices * self.rows * (self.columns + RESULT_PADDING) * byte_width(self.product.type)
        return max(results, self.stages * sum(layout.count * layout.bytes for layout in self.layouts))

    @cached_property
    def pieces(self) -> list[int]:
        """For each operand, the vectors that a thread copies in a step."""
        operands = zip((self.product.left, self.product.right), self.layouts)
        return [math.ceil(layout.extent * self.depth / operand.width / self.threads) for operand, layout in operands]

    def registers(self, gpu: Gpu) -> int:
        words = max(1, byte_width(self.product.type) // 4)
        count = (self.multiplier.totals * (1 + self.is_long) + self.multiplier.operand_registers()) * words
        operands = zip((self.product.left, self.product.right), self.pieces)
        return count + sum(pieces * operand.registers(gpu) for operand, pieces in operands) + SPARE_REGISTERS


def candidates(product: Product, gpu: Gpu) -> Iterator[tuple[Tiles, int]]:
    """Yield each tiling that fits the device, with the rate of its multiplier."""
    operands = (product.left, product.right)
    for kind, rate in multipliers_for(product.left.type, product.right.type, product.type, gpu):
        stages = (4, 5) if kind.is_async else (3, 4) if any(o.is_async(gpu) for o in operands) else (2,)
        slices = (1,) if kind.is_async else (1, 2, 4, 8)
        for shape, *rest in itertools.product(kind.shapes, (1, 2, 4), (1, 2, 4), slices, kind.depths, stages):
            tiles = Tiles(product, kind(*shape), *rest)
            if (
                64 <= tiles.threads <= min(MOST_THREADS, gpu.most_threads)
                and all(layout.length % operand.width == 0 for operand, layout in zip(operands, tiles.layouts))
                and tiles.shared_bytes <= gpu.shared_bytes
                and tiles.registers(gpu) <= gpu.registers
            ):
                yield tiles, rate


def occupancy(blocks: int, shared_bytes: int, registers: int, gpu: Gpu) -> tuple[int, int]:
    """How many blocks a multiprocessor gets, and how many of them it holds at once, given what each needs."""
    each = math.ceil(blocks / gpu.multiprocessors)
    return each, max(1, min(each, gpu.shared_bytes // shared_bytes, REGISTER_FILE // registers))


def cycles(tiles: Tiles, rate: int, gpu: Gpu) -> float:
    product, multiplier = tiles.product, tiles.multiplier
    operands, groups = (product.left, product.right), tiles.threads // multiplier.threads
    blocks = poly.estimate(product.batch.count) * math.ceil(planned_extent(product.rows.count) / tiles.rows)
    blocks *= math.ceil(planned_extent(product.columns.count) / tiles.columns)
    steps, warps = math.ceil(planned_extent(product.depth.count) / tiles.depth), tiles.threads / 32

    copied = sum(layout.extent * tiles.depth * layout.bytes for layout in tiles.layouts)
    read = groups * tiles.slice_depth * multiplier.reads() * max(operand.bytes for operand in operands)
    multiplying = tiles.rows * tiles.columns * tiles.depth / rate
    copying = sum(n * (6 + 4 * o.tests) for n, o in zip(tiles.pieces, operands)) + 20
    busy = max(
        multiplying + copying * warps / SCHEDULERS / (1 if rate == gpu.multiply_adds else 4),
        (copied + read) / SHARED_BYTES_PER_CYCLE,
        copied / GLOBAL_BYTES_PER_CYCLE,
    )
    waits = MEMORY_LATENCY / (tiles.ahead if all(operand.is_async(gpu) for operand in operands) else 1)
    alone = multiplying * max(1, SCHEDULERS / warps) + (0 if multiplier.is_async else STEP_LATENCY + 2 * copying)
    finishing = tiles.rows * tiles.columns * (tiles.slices * 8 + len(product.nest.parts)) / SHARED_BYTES_PER_CYCLE

    each, together = occupancy(blocks, tiles.shared_bytes, tiles.threads * tiles.registers(gpu), gpu)
    turn = steps * max(together * busy, alone, waits) + 2 * MEMORY_LATENCY + together * finishing
    return each / together * turn


def ranked_tiles(product: Product, gpu: Gpu) -> list[Tiles]:
    """Every tiling that fits the device, in the order of their modelled times."""
    ranked = sorted(candidates(product, gpu), key=lambda pair: (cycles(pair[0], pair[1], gpu), pair[0].shared_bytes))
    return [tiles for tiles, _ in ranked]
