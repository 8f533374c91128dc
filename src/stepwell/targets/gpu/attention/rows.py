"""Schedule attention for a few queries, or with heads too wide for tiles. Keys and values are read where they lie.

for step of as many keys as the block has threads:
    each thread scores its own key for the block's queries, unless the mask hides it from all of them
    raise the peaks; scale down the sums so far; put exp(scores - peak) in shared memory
    the threads lie along the values' columns, and add up those from the first visible key to the last
store(sums / total)

`graph/split_attention.py` makes each part of a long cache one more head, so that there are blocks for the whole device.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.analysis.attention import DOT, PEAK, TOTAL
from stepwell.ir.analysis.masks import NEVER, is_hidden
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Index, Tensor, apply, select
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit import math_functions
from stepwell.lowering.emit.accumulate import Accumulation
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import Vectorizer, all_of, placeholder
from stepwell.targets.gpu.attention.loops import (
    FIRST,
    SECOND,
    AttentionLoops,
    corrected,
    evaluate,
    larger_or_nan,
    plus,
    store_results,
    times,
    weight,
)
from stepwell.targets.gpu.code import ThreadCode, lanes_of, pack
from stepwell.targets.gpu.description import Gpu, power_of_two_above, powers_of_two
from stepwell.targets.gpu.points import LEAST_THREADS, THREADS
from stepwell.targets.gpu.units import Units

USUAL_QUERIES, MOST_QUERIES = 4, 8  # that share one reading of the keys and the values
MOST_THREADS = 256
UNROLLED_UPDATES = 32  # of a thread's vectors, in one loop body
_SUM = Accumulator(0, "f32")


@dataclass(frozen=True)
class AttentionRowSchedule:
    loops: AttentionLoops
    outputs: set[Tensor]  # which may hold the tensors of the peaks and the totals, beside the attention's results
    features: Units  # both in vectors
    columns: Units
    queries: int
    threads: int

    @property
    def across(self) -> int:
        """How many threads lie along the columns. If that is not all of them, other blocks take the rest."""
        return min(self.threads, power_of_two_above(poly.estimate(self.columns.count)))

    @property
    def grid(self) -> tuple[Size, Size, Size]:
        down = poly.ceil_div(self.loops.queries.count, self.queries)
        return self.loops.heads.count, down, poly.ceil_div(self.columns.count, self.across)

    @property
    def blocks(self) -> Size:
        return poly.product(self.grid)

    def describe(self) -> dict[str, int]:
        return {"queries": self.queries, "threads": self.threads}

    def emit(self, code: ThreadCode) -> None:
        _Block(code, self).emit()


def attention_row_schedules(loops: AttentionLoops, outputs: set[Tensor], gpu: Gpu) -> list[AttentionRowSchedule]:
    """All the schedules that take an attention by rows, with the default first."""

    def in_vectors(units: Units, operand: Expr) -> Units:
        type = min((load.type for load in expr.loads([operand]) if load.loops), key=expr.byte_width, default="f32")
        return replace(units, width=gpu.width(units.count, type))

    features, columns = (
        in_vectors(loops.features, loops.attention.key),
        in_vectors(loops.columns, loops.attention.value),
    )
    most = min(MOST_QUERIES, power_of_two_above(poly.estimate(loops.queries.count)))
    default = AttentionRowSchedule(loops, outputs, features, columns, min(most, USUAL_QUERIES), THREADS)
    others = [
        replace(default, queries=queries, threads=threads)
        for threads in powers_of_two(LEAST_THREADS, min(MOST_THREADS, gpu.most_threads))
        for queries in powers_of_two(1, most)
        if 4 * threads * (queries + max(queries, columns.width, 2)) <= gpu.shared_bytes
    ]
    return [default, *others]


class _Block:
    """The code of one block. What its loop carries is a vector of peaks, one of totals, and then each query's sums."""

    def __init__(self, code: ThreadCode, schedule: AttentionRowSchedule) -> None:
        self._code, self._schedule, self._loops = code, schedule, schedule.loops
        head, down, across = map(code.name, poly.delinearize(code.block, schedule.grid))
        self._top, counters = down * schedule.queries, self._loops.heads.counters(code, head)
        self._rows = [counters | self._loops.query_at(code, self._top + row) for row in range(schedule.queries)]
        self._sharers, self._share = schedule.threads // schedule.across, code.name(code.thread // schedule.across)
        self._vector = code.name(across * schedule.across + code.thread % schedule.across)
        self._weights = code.reserve("f32", schedule.threads * schedule.queries)
        self._unroll = max(2, UNROLLED_UPDATES // schedule.queries // 2)

    def _zeros(self, width: int) -> list[Value]:
        return [pack([self._code.constant(0, "f32")] * width)] * len(self._rows)

    def emit(self) -> None:
        code, schedule, loops = self._code, self._schedule, self._loops
        state = [pack([code.constant(start, "f32")] * len(self._rows)) for start in (-math.inf, 0)]
        steps = poly.ceil_div(loops.keys.count, schedule.threads)
        peaks, totals, *sums = code.fold(0, steps, [*state, *self._zeros(schedule.columns.width)], self._step)
        totals = code.combine_across(totals, plus, schedule.threads)
        sums = [code.combine_across(vector, plus, self._sharers, schedule.across) for vector in sums]

        def finish() -> None:
            for row, own in enumerate(zip(self._rows, lanes_of(peaks), lanes_of(totals), sums)):
                code.when_less(self._top + row, loops.queries.count, functools.partial(self._store, *own))

        code.when_less(self._share, 1, finish)

    def _store(self, counters: dict[Atom, Size], peak: Value, total: Value, sums: Value) -> None:
        code, attention = self._code, self._loops.attention
        store_results(code, self._loops, counters, peak, total, [(self._vector * self._schedule.columns.width, sums)])

        def store_statistics() -> None:
            values: dict[Expr, Value] = {PEAK: peak, TOTAL: corrected(code, attention, counters, peak, total)[1]}
            for role, load in attention.statistics.items():
                if load.tensor in self._schedule.outputs:
                    code.write(load.tensor, poly.substitute(load.offset, counters), values[role])

        if any(load.tensor in self._schedule.outputs for load in attention.statistics.values()):
            code.when_less(self._vector, 1, store_statistics)

    def _step(self, step: Size, state: list[Value]) -> list[Value]:
        code, loops, threads, (peaks, totals, *sums) = self._code, self._loops, self._schedule.threads, state
        first, count = step * threads, loops.keys.count
        at = {loops.key: code.name(poly.minimum(first + code.thread, count - 1))}
        exists, score = expr.before(first + code.thread, count), loops.attention.score
        masked = is_hidden(score, expr.const(-math.inf, "f32"))
        score, hidden = math_functions.expand([select(exists, score, -math.inf), masked | ~exists])
        is_skipped = all_of([evaluate(code, hidden, row | at) for row in self._rows])
        dots = code.choose(is_skipped, lambda: self._zeros(1), lambda: self._dots(at))
        scores = pack([evaluate(code, score, row | at, {DOT: dot}) for row, dot in zip(self._rows, dots)])

        raised = larger_or_nan(peaks, code.combine_across(scores, larger_or_nan, threads))
        scales, weights = weight(code, peaks, raised), weight(code, scores, raised)
        start, stop = (0, poly.minimum(count - first, threads)) if masked is NEVER else self._visible(is_skipped)
        code.write(self._weights, code.thread * len(self._rows), weights, len(self._rows))
        code.barrier()
        sums = [evaluate(code, FIRST * SECOND, {}, {FIRST: own, SECOND: s}) for own, s in zip(sums, lanes_of(scales))]
        sums = self._mix(first, start, code.name(stop), sums)
        code.barrier()
        return [raised, plus(times(totals, scales), weights), *sums]

    def _dots(self, key: dict[Atom, Size]) -> list[Value]:
        """The products of one key with each query."""
        code, attention, features = self._code, self._loops.attention, self._schedule.features
        update = fused(_SUM + attention.query * attention.key)

        def add(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
            vectorizer = Vectorizer(code)
            for (number,) in positions:
                points = (features.point(code, number, row | key) for row in self._rows)
                totals = [vectorizer.vector(update, replace(p, accumulators=(t,))) for p, t in zip(points, totals)]
            return totals

        totals = Accumulation(code, add, self._unroll, None).run((features.count,), self._zeros(features.width))
        return [functools.reduce(plus, lanes_of(total)) for total in totals]

    def _visible(self, is_skipped: Value) -> tuple[Size, Size]:
        """The first of a step's keys that is not skipped, and the one after the last. With none, the range is empty."""
        code, threads, flag = self._code, self._schedule.threads, placeholder("i1")
        after = apply("arith.index_cast", Index(code.thread + 1), type="i32")
        ends = [evaluate(code, select(flag, 0, end), {}, {flag: is_skipped}) for end in (threads + 1 - after, after)]
        farthest = code.combine_across(pack(ends), lambda a, b: build.value("arith.maxsi", [a, b], a.type), threads)
        rest, stop = (
            code.variable(build.value("arith.index_cast", [e], "index"), 0, threads) for e in lanes_of(farthest)
        )
        return threads - rest, stop

    def _mix(self, first: Size, start: Size, stop: Size, sums: list[Value]) -> list[Value]:
        """Add this thread's share of some of a step's values, each times its weight for each query."""
        code, loops, columns = self._code, self._loops, self._schedule.columns
        update, own = fused(_SUM + FIRST * loops.attention.value), code.name(start + self._share)
        column = columns.point(code, code.name(poly.minimum(self._vector, columns.count - 1)), self._rows[0])

        def add(positions: Sequence[Shape], sums: list[Value]) -> list[Value]:
            for (turn,) in positions:
                key = own + turn * self._sharers
                point = replace(column, counters=column.counters | {loops.key: first + key})
                given = {loops.attention.value: Vectorizer(code).vector(loops.attention.value, point)}
                weights = lanes_of(code.read(self._weights, key * len(sums), len(sums)))
                sums = [
                    Vectorizer(code, given | {FIRST: factor}).vector(update, replace(point, accumulators=(total,)))
                    for factor, total in zip(weights, sums)
                ]
            return sums

        turns = code.name(poly.ceil_div(code.name(poly.maximum(stop - own, 0)), self._sharers))
        return Accumulation(code, add, self._unroll, None).run((turns,), sums)
