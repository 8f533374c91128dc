"""The floor under the other schedules: a thread takes one vector of results, and runs the reduction loops, if any.

Where that would leave the device idle, several threads share each reduction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Apply, byte_width
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.accumulate import Accumulation, Blocking, Step, is_float_sum
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import Point, Vectorizer
from stepwell.targets.gpu.code import ThreadCode
from stepwell.targets.gpu.description import Gpu, power_of_two_below, powers_of_two
from stepwell.targets.gpu.units import Units, most_lanes

THREADS = 128
LEAST_THREADS = 64  # in a block: the widest subgroup
LEAST_SHARE = 16  # terms for each thread that shares a reduction: combining the shares costs about as much
UNROLLED_OPERATIONS = 128


def blocking_for(nest: Nest) -> Blocking | None:
    """How to split a nest's sum of floats into blocks, or None for any other nest.

    Totals are no wider than their terms, since many devices are slow at f64, or lack it.
    """
    return Blocking(256, nest.update[0].type) if is_float_sum(nest.update) else None


def combiner_of(nest: Nest) -> Apply:
    (combiner,) = nest.update
    assert isinstance(combiner, Apply)
    return combiner


def combine(combiner: Apply, a: Value, b: Value) -> Value:
    return build.apply(combiner, [a, b], str(a.type))


@dataclass(frozen=True)
class PointSchedule:
    nest: Nest
    units: Units
    sharers: int = 1  # how many threads share one reduction
    threads: int = THREADS

    @staticmethod
    def plain(nest: Nest) -> "PointSchedule":
        return PointSchedule(nest, Units.of(nest, range(nest.parallel)))

    @property
    def blocks(self) -> Size:
        return poly.ceil_div(self.units.count, self.threads // self.sharers)

    def describe(self) -> dict[str, int]:
        return {"lanes": self.units.width, "sharers": self.sharers, "threads": self.threads}

    def emit(self, code: ThreadCode) -> None:
        nest, count, across = self.nest, self.units.count, self.threads // self.sharers
        number = code.name(code.block * across + code.thread % across)

        def alone() -> None:
            point = self.units.point(code, number)
            if nest.update:
                point = replace(point, accumulators=tuple(self._reduce(code, point)))
            Vectorizer(code).store(nest.stores, [point])

        if self.sharers == 1:
            code.when_less(number, count, alone)
            return
        # Threads beyond the last result repeat it, since all must reach the barriers.
        point, share = self.units.point(code, code.name(poly.minimum(number, count - 1))), code.thread // across
        combiner = combiner_of(nest)
        total = self._reduce_share(code, point, code.name(share))
        total = code.combine_across(total, lambda a, b: combine(combiner, a, b), self.sharers, across)

        def finish() -> None:
            vectorizer = Vectorizer(code)
            whole = combine(combiner, total, vectorizer.vector(nest.init[0], point))
            vectorizer.store(nest.stores, [replace(point, accumulators=(whole,))])

        code.when_less(share, 1, finish)

    def _accumulation(self, code: ThreadCode, step: Step) -> Accumulation:
        return Accumulation(
            code, step, max(1, min(9, UNROLLED_OPERATIONS // len(self.nest.parts))), blocking_for(self.nest)
        )

    def _reduce(self, code: ThreadCode, point: Point) -> list[Value]:
        nest, updates = self.nest, [fused(update) for update in self.nest.update]
        loops = [poly.loop(number) for number in range(nest.parallel, len(nest.sizes))]

        def step(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
            vectorizer = Vectorizer(code)
            for position in positions:
                here = Point(point.counters | dict(zip(loops, position)), point.lanes, tuple(totals))
                totals = [vectorizer.vector(update, here) for update in updates]
            return totals

        start = [Vectorizer(code).vector(value, point) for value in nest.init]
        sizes = nest.sizes[nest.parallel :]
        return self._accumulation(code, step).run(sizes, start) if sizes else step([()], start)

    def _reduce_share(self, code: ThreadCode, point: Point, share: Size) -> Value:
        terms, combiner = Units.of(self.nest, range(self.nest.parallel, len(self.nest.sizes))), combiner_of(self.nest)

        def step(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
            vectorizer = Vectorizer(code)
            for (turn,) in positions:
                totals = [
                    accumulate(
                        code,
                        turn * self.sharers + share,
                        terms.count,
                        totals[0],
                        lambda number: vectorizer.vector(
                            fused(combiner),
                            Point(point.counters | terms.counters(code, number), point.lanes, tuple(totals)),
                        ),
                    )
                ]
            return totals

        neutral = idioms.identity(combiner)
        assert neutral is not None
        turns = poly.ceil_div(terms.count, self.sharers)
        return self._accumulation(code, step).run((turns,), [Vectorizer(code).vector(neutral, point)])[0]


def point_schedules(nest: Nest, gpu: Gpu) -> list[PointSchedule]:
    """All the schedules of a nest that fit the device, with the default first."""
    widest = gpu.width(nest.sizes[nest.parallel - 1], nest.stores[0].tensor.type, most_lanes([nest]))
    default = PointSchedule(nest, Units.of(nest, range(nest.parallel), min(widest, 4 if nest.update else 8)))
    may_share = idioms.reduced_term(nest.update) is not None

    def most_sharing_threads(width: int) -> int:
        return min(gpu.most_threads, gpu.shared_bytes // (byte_width(nest.update[0].type) * width))

    if may_share:
        terms, count = poly.estimate(poly.product(nest.sizes[nest.parallel :])), poly.estimate(default.units.count)
        side_by_side = min(8, power_of_two_below(count))  # a cache line of results
        room = most_sharing_threads(default.units.width) // side_by_side
        sharers = power_of_two_below(min(gpu.threads // max(1, count), terms // LEAST_SHARE, room))
        default = replace(default, sharers=sharers, threads=max(THREADS, sharers * side_by_side))
    others = [
        PointSchedule(nest, replace(default.units, width=width), sharers, threads)
        for width in reversed(powers_of_two(1, widest))
        for threads in powers_of_two(LEAST_THREADS, gpu.most_threads)
        for sharers in powers_of_two(1, threads if may_share and threads <= most_sharing_threads(width) else 1)
    ]
    return [default, *others]


def accumulate(code: ThreadCode, number: Size, count: Size, total: Value, update: Callable[[Size], Value]) -> Value:
    """Return `update(number)`, or `total` for a number beyond the last. With no branch, loads are issued together."""
    if poly.at_most(number + 1, count):
        return update(number)
    new = update(poly.minimum(number, count - 1))
    return build.value("arith.select", [code.less(number, count), new, total], total.type)
