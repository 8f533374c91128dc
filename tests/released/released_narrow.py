"""A target for a core with 128-bit vectors, few registers and no cache worth blocking for.

It takes over at the `vector` stage, and leaves buffers, LLVM and the runtime to the CPU target.
"""

import copy
from dataclasses import dataclass, replace

from stepwell.sdk.schedules import (
    Accumulation,
    Core,
    Point,
    Sweep,
    Vectorizer,
    blocking_for,
    expr,
    kernel_nests,
    poly,
    schedule_kernels,
    shared_schedule,
    with_vector_math,
)
from stepwell.sdk.targets import CpuTarget, InputError, ModulePass


@dataclass(frozen=True)
class Chip:
    """The description. It also answers the graph passes, as the target's `Preferences`."""

    registers: int = 16
    vector_bytes: int = 16

    @property
    def core(self):
        """For the shared helpers."""
        return Core(self.vector_bytes, self.registers, has_fma=False, l1_bytes=16 << 10, l2_bytes=16 << 10)

    @property
    def block(self):
        """The rows and vectors of results that stay in registers. The other half of those holds operands."""
        vectors = 2 if self.registers >= 16 else 1
        return max(1, self.registers // 2 // vectors), vectors

    def lanes(self, type):
        return self.core.lanes(type)

    def panel(self, rows, columns, type, is_window):
        """Weights are stored one block wide, so that a block reads them in order."""
        return self.lanes(type) * self.block[1]

    def longest_fused_row(self):
        """There is no cache to keep a row in."""
        return 0


class OutputStationary:
    """Compute one block of results at a time: it stays in registers through the whole reduction, and is stored once."""

    scratch = ()

    def __init__(self, nest, chip):
        # A nest's parallel loops come first, and the last of those runs along memory. Two more that run once give
        # every nest, even a scalar's, a loop for the rows of a block and one for its columns.
        nest = nest.with_loops((1, 1, *nest.sizes), nest.parallel + 2, poly.counters(len(nest.sizes), 2))
        self.nest, columns = nest, nest.parallel - 1
        self.row_loop = _loop_with_reuse(nest, columns)
        rows, vectors = chip.block
        self.rows = min(rows, poly.estimate(nest.sizes[self.row_loop])) or 1
        self.sweep = Sweep(poly.loop(columns), nest.sizes[columns], chip.lanes(nest.stores[0].tensor.type), vectors)
        self.grid = [*nest.sizes[:columns], self.sweep.groups]
        self.grid[self.row_loop] = poly.ceil_div(nest.sizes[self.row_loop], self.rows)

        # A tile is what a thread takes at once: enough blocks to be worth the handing over.
        work = self.rows * self.sweep.span * poly.estimate(poly.product(nest.sizes[nest.parallel :])) * len(nest.parts)
        self.blocks_per_tile = max(1, chip.core.least_tile_work // max(1, work))
        self.tiles = poly.ceil_div(poly.product(self.grid), self.blocks_per_tile)

    def describe(self):
        return {"rows": self.rows, "columns": self.sweep.span}

    def emit(self, code, first, last):
        def block(number):
            *outer, group = map(code.name, poly.delinearize(number, self.grid))
            # A short last block computes its last row again.
            top, bottom = outer[self.row_loop] * self.rows, self.nest.sizes[self.row_loop] - 1
            rows = [
                poly.bind_loops(outer) | {poly.loop(self.row_loop): code.name(poly.minimum(top + row, bottom))}
                for row in range(self.rows)
            ]

            def compute(vectors):
                self._compute(code, [Point(row, lanes) for row in rows for lanes in vectors])

            self.sweep.emit(code, compute, group, group + 1)

        stop = poly.minimum(last * self.blocks_per_tile, poly.product(self.grid))
        code.repeat(first * self.blocks_per_tile, stop, block)

    def _compute(self, code, points):
        nest, count = self.nest, len(self.nest.update)

        def holding(totals, position=()):
            """Each point with its accumulators, at a position of the reduction's loops."""
            inner = {poly.loop(nest.parallel + number): index for number, index in enumerate(position)}
            return [
                Point(point.counters | inner, point.lanes, tuple(totals[number * count : (number + 1) * count]))
                for number, point in enumerate(points)
            ]

        def evaluate(expressions, where):
            vectorizer = Vectorizer(code)  # it computes, and loads, once what several points share
            return [vectorizer.vector(expression, point) for point in where for expression in expressions]

        def step(positions, totals):
            for position in positions:
                totals = evaluate(nest.update, holding(totals, position))
            return totals

        totals = evaluate(nest.init, points)
        if nest.update:
            loops = Accumulation(code, step, unroll=1, blocking=blocking_for(nest.update, is_contraction=False))
            totals = loops.run(nest.sizes[nest.parallel :], totals)
        Vectorizer(code).store(nest.stores, holding(totals))


def _loop_with_reuse(nest, columns):
    """The longest parallel loop whose iterations load the same vector, as a matmul's rows do; else the first."""
    vectors = [load for load in expr.loads(nest.update) if poly.loop(columns) in load.loops]
    shared = [number for number in range(columns) if any(poly.loop(number) not in load.loops for load in vectors)]
    return max(shared, key=lambda number: poly.estimate(nest.sizes[number]), default=0)


class NarrowTarget(CpuTarget):
    """`narrow`, or `narrow:N` for N vector registers."""

    variants = ("8", "16", "32")

    def __init__(self, variant=""):
        if variant not in ("", *self.variants):
            raise InputError(f"unknown target 'narrow:{variant}'; the registers can be {', '.join(self.variants)}")
        super().__init__()
        self.chip = Chip(int(variant)) if variant else Chip()

    def __repr__(self):
        return f"NarrowTarget({self.chip}, {self.machine})"

    @property
    def preferences(self):
        return self.chip

    def stages(self, opt_level):
        vector, *later = super().stages(opt_level)
        if opt_level:  # level 0 keeps the plain loops, as a reference
            schedule = ModulePass("schedule", lambda module: schedule_kernels(module, self.chip.core, self._choose))
            vector = replace(vector, passes=[schedule])
        return [vector, *later]

    def without(self, technique):
        changes = {"tiling": {"registers": 2}, "vectorization": {"vector_bytes": 4}}
        other = copy.copy(self)
        other.chip = replace(self.chip, **changes.get(technique, {}))
        return other

    def _choose(self, kernel, core):
        nest, *fused = kernel_nests(kernel)
        if fused:  # rows that were fused all the same, as in another target's dump
            return shared_schedule(kernel, core)
        return OutputStationary(with_vector_math(nest, core).coalesced(), self.chip)
