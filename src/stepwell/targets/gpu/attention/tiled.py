"""Schedule attention for many queries, with both products on the device's multiplier.

copy the block's queries to shared memory
for step of keys, unless the mask hides it from all of those:
    scores = queries x keys                   # while the step's values arrive
    raise each row's peak; scale down its sums so far
    sums += exp(scores - peak) x values       # while the next step's keys arrive
store(sums / total)

A group of threads keeps the same rows in both products, so its scores and sums never leave its registers.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from stepwell.ir.analysis.attention import DOT, PEAK
from stepwell.ir.analysis.masks import NEVER, is_hidden, is_real
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, select
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit import math_functions
from stepwell.lowering.emit.vectorizer import all_of, placeholder
from stepwell.lowering.schedules.fields import Field
from stepwell.targets.gpu.attention.loops import (
    FIRST,
    AttentionLoops,
    evaluate,
    larger,
    plus,
    store_results,
    times,
    weight,
)
from stepwell.targets.gpu.attention.positions import without_masks
from stepwell.targets.gpu.attention.tiles import AttentionTiles, ranked_tiles
from stepwell.targets.gpu.attention.visibility import Steps, visible_steps
from stepwell.targets.gpu.code import AWAIT_COPIES, COMMIT_COPIES, ThreadCode, lanes_of, pack
from stepwell.targets.gpu.contraction.multipliers import PUBLISH, Held, Multiplier, Term, Work
from stepwell.targets.gpu.contraction.staging import Staged, Stager
from stepwell.targets.gpu.description import Gpu


@dataclass(frozen=True)
class TiledAttentionSchedule:
    tiles: AttentionTiles

    @property
    def threads(self) -> int:
        return self.tiles.threads

    @property
    def grid(self) -> tuple[Size, Size]:
        return self.tiles.loops.heads.count, poly.ceil_div(self.tiles.loops.queries.count, self.tiles.queries)

    @property
    def blocks(self) -> Size:
        return poly.product(self.grid)

    def describe(self) -> dict[str, Field]:
        tiles = self.tiles
        return {"multiplier": tiles.kind.name, "queries": tiles.queries, "keys": tiles.keys, "rows": tiles.rows}

    def emit(self, code: ThreadCode) -> None:
        head, number = map(code.name, poly.delinearize(code.block, self.grid))
        # The last queries go first, since under a causal mask they take longest.
        place = code.variable(code.index(self.grid[1] - 1 - number), 0, poly.interval(self.grid[1])[1] - 1)
        top = place * self.tiles.queries if self.grid[1] != 1 else 0
        _Block(code, self.tiles, self.tiles.loops.heads.counters(code, head), top).emit()


def tiled_schedules(loops: AttentionLoops, gpu: Gpu) -> list[TiledAttentionSchedule]:
    """All the tiled schedules of an attention that fit the device, with the default first."""
    return list(map(TiledAttentionSchedule, ranked_tiles(loops, gpu)))


def _flat(vectors: Sequence[Value]) -> list[Value]:
    return [lane for vector in vectors for lane in lanes_of(vector)]


class _Block:
    """The code of one block. What its loop carries is a vector of peaks, one of totals, and then the sums."""

    def __init__(self, code: ThreadCode, tiles: AttentionTiles, head: dict[Atom, Size], top: Size) -> None:
        self._code, self._tiles, self._loops, self._head, self._top = code, tiles, tiles.loops, head, top
        group, self._lane = map(code.name, poly.divide(code.thread, tiles.kind.threads))
        self._corner = group * tiles.rows
        self._last_query = code.name(poly.minimum(top + tiles.queries, self._loops.queries.count) - 1)
        self._queries, self._keys, self._values = (
            Stager(code, operand, layout, code.reserve(operand.type, layout.count), head, first, is_keys)
            for (operand, layout), first, is_keys in zip(tiles.staged, (top, 0, 0), (False, True, False))
        )
        self._weights = None
        if not tiles.kind.takes_held:
            self._weights = Staged(code.reserve("f32", tiles.weights.count), tiles.weights, 0, self._corner)
        self._query_tile = replace(self._queries.tile(0), own=self._corner)
        self._key_tile = replace(self._keys.tile(0), layout=self._keys.tile(0).layout.transposed)

        layouts = self._query_tile.layout, self._key_tile.layout
        runs = tiles.scoring.results(layouts, self._lane, tiles.scoring.start(code, "f32"))
        # The row and the key of each of this thread's scores, within its group's.
        self._scores = [(row, key + n) for row, key, values in runs for n in range(len(values))]
        self._rows = {row: self._loops.query_at(code, top + self._corner + row) for row, _ in self._scores}

    def emit(self) -> None:
        code, tiles, loops = self._code, self._tiles, self._loops
        self._queries.begin(0, 0)()
        steps = Steps(code, poly.ceil_div(loops.keys.count, tiles.keys))
        hidden = NEVER if poly.at_most(steps.whole, 1) else is_hidden(tiles.operands.score, PEAK)
        if hidden is not NEVER:
            (beside_real_scores,) = math_functions.expand(expr.replace([hidden], {PEAK: PEAK.like(0)}))
            queries = self._top, self._last_query
            steps = visible_steps(steps, loops, beside_real_scores, self._head, queries, tiles.keys)
        state = [pack([code.constant(start, "f32")] * len(self._rows)) for start in (-math.inf, 0)]
        state += tiles.mixing.start(code, "f32")

        def sweep(_: Size, carried: list[Value]) -> list[Value]:
            """A finite mask hides nothing in a row that has no real score, so such a block also takes the rest."""
            own = replace(steps, bits=carried[0])
            state = self._sweep(own, carried[1:])
            are_real = all_of(lanes_of(evaluate(code, is_real(FIRST), {}, {FIRST: state[0]})))
            return [own.others_if(build.value("arith.xori", [are_real, code.constant(1, "i1")], "i1")), *state]

        if hidden.accumulates:
            assert steps.bits is not None
            self._finish(*code.fold(0, 2, [steps.bits, *state], sweep)[1:])
        else:
            self._finish(*self._sweep(steps, state))

    def _sweep(self, steps: Steps, state: list[Value]) -> list[Value]:
        """Emit the loop over some steps."""
        code, count, first = self._code, steps.count(), steps.first_from(0)
        self._begin_keys(first, 0, count)()

        def turn(number: Size, carried: list[Value]) -> list[Value]:
            step = number if steps.bits is None else code.variable(carried[0], *poly.interval(first))
            self._await_tile()
            store_values = self._values.begin(step, 0)
            state, weights = self._weigh(step, *carried[1:])
            store_values()
            self._await_tile()
            following = steps.first_from(step + 1)
            store_keys = self._begin_keys(following, number + 1, count)
            sums = self._multiply(self._tiles.mixing, weights, self._values.tile(0), state[2:])
            store_keys()
            return [code.index(following), *state[:2], *sums]

        return code.fold(0, count, [code.index(first), *state], turn)[1:]

    def _begin_keys(self, step: Size, number: Size, count: Size) -> Callable[[], None]:
        """Start to copy a step's keys, for the turn `number` of `count`, and return the function that finishes that."""
        if not self._tiles.operands.key.is_async(self._code.gpu):
            return self._keys.begin(step, 0)  # with no branch, which the loaded values could not leave
        self._code.when_less(number, count, lambda: self._keys.begin(step, 0)())
        return lambda: None

    def _await_tile(self) -> None:
        """Wait until the tile that was begun last has arrived, and every thread is done with the other."""
        self._await_own_copies()
        if self._tiles.kind.is_async:
            build.operation(PUBLISH)
        self._code.barrier()

    def _await_own_copies(self) -> None:
        if self._code.gpu.async_copies:
            build.operation(COMMIT_COPIES)
            build.operation(AWAIT_COPIES, pending=0)

    def _multiply(self, multiplier: Multiplier, left: Staged | Held, right: Staged, totals: list[Value]) -> list[Value]:
        a, b = placeholder(left.tensor.type if isinstance(left, Staged) else "f32"), placeholder(right.tensor.type)
        term = Term.of(Accumulator(0, "f32") + expr.as_float(a) * expr.as_float(b), a, b)
        work = Work(self._code, term, self._lane, left, right, right.layout.depth)
        return multiplier.settled(multiplier.multiply(work, totals))

    def _weigh(self, step: Size, peaks: Value, totals: Value, *sums: Value) -> tuple[list[Value], Staged | Held]:
        """Compute a step's weights. Also return the state with their totals, and with the sums scaled to suit."""
        code, scoring = self._code, self._tiles.scoring
        dots = _flat(self._multiply(scoring, self._query_tile, self._key_tile, scoring.start(code, "f32")))
        scores = self._scores_of(step, dots)
        # A NaN does not become the peak, but its weight makes the total one.
        raised = larger(peaks, self._across_row(self._by_row(scores, larger), larger))
        scale, peak_of = weight(code, peaks, raised), dict(zip(self._rows, lanes_of(raised)))
        weights = [weight(code, score, peak_of[row]) for score, (row, _) in zip(scores, self._scores)]
        totals = plus(times(totals, scale), self._by_row(weights, plus))

        scale_of = dict(zip(self._rows, lanes_of(scale)))
        scaled = (times(value, scale_of[row]) for row, _, values in self._results(sums) for value in values)
        width = len(lanes_of(sums[0]))
        state = [raised, totals, *(pack(list(itertools.islice(scaled, width))) for _ in sums)]
        if self._weights is None:
            return state, Held(weights)
        for value, (row, key) in zip(weights, self._scores):
            code.write(self._weights.tensor, self._weights.offset(row, key), value)
        return state, self._weights

    def _scores_of(self, step: Size, dots: list[Value]) -> list[Value]:
        """Turn a step's products into scores. One that is clear of the masks and of the end skips their tests."""
        code, loops, size = self._code, self._loops, self._tiles.keys
        first, count, score = step * size, loops.keys.count, self._tiles.operands.score
        is_whole = poly.exact_quotient(count, size) is not None

        def scores(score: Expr, may_overrun: bool) -> list[Value]:
            (score,), values = math_functions.expand([score]), []
            for dot, (row, key) in zip(dots, self._scores):
                at = poly.minimum(first + key, count - 1) if may_overrun else first + key
                guarded = select(expr.before(first + key, count), score, -math.inf) if may_overrun else score
                values.append(evaluate(code, guarded, self._head | self._rows[row] | {loops.key: at}, {DOT: dot}))
            return values

        last = poly.minimum(first + size, count) - 1
        box = {loops.queries.loops[0]: (self._top, self._last_query), loops.key: (first, last)}
        plain, is_clear = without_masks(score, box)
        if plain is score and (is_whole or poly.at_most(count, size)):
            return scores(score, not is_whole)
        is_clear = is_clear if is_whole else is_clear & expr.before(first + size - 1, count)
        branches = (lambda: scores(plain, False)), (lambda: scores(score, not is_whole))
        return code.choose(evaluate(code, math_functions.expand([is_clear])[0], self._head), *branches)

    def _by_row(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Combine a value for each of this thread's scores into a vector with a lane for each of its rows."""
        of_row = ([value for value, (own, _) in zip(values, self._scores) if own == row] for row in self._rows)
        return pack([functools.reduce(combine, each) for each in of_row])

    def _across_row(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return self._code.combine_across(vector, combine, *self._tiles.kind.row_sharers)

    def _results(self, sums: Sequence[Value]) -> list[tuple[Size, Size, Sequence[Value]]]:
        layouts = self._tiles.weights, self._values.tile(0).layout
        return list(self._tiles.mixing.results(layouts, self._lane, list(sums)))

    def _finish(self, peaks: Value, totals: Value, *sums: Value) -> None:
        self._await_own_copies()  # in a block that took no step, those of the queries
        code, loops, results = self._code, self._loops, self._results(sums)
        for (row, counters), peak, total in zip(
            self._rows.items(), lanes_of(peaks), lanes_of(self._across_row(totals, plus))
        ):
            vectors = []
            for column, values in ((column, values) for own, column, values in results if own == row):
                width = math.gcd(len(values), poly.estimate(loops.columns.count))
                vectors += [(column + n, pack(values[n : n + width])) for n in range(0, len(values), width)]
            store = functools.partial(store_results, code, loops, self._head | counters, peak, total, vectors)
            code.when_less(self._top + self._corner + row, loops.queries.count, store)
