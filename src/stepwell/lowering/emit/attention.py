"""Schedule attention with an online softmax, so that only a block of scores ever exists.

for head, block of queries:               # what a thread takes
    copy the queries, transposed
    for block of keys:
        copy its keys and values
        for panel of queries, unless the mask hides all of it:
            scores = keys x queries
            raise the running peak; scale down the sums so far
            sums += values x exp(scores - peak)
    store(sums / total)

Queries lie along the lanes. Peaks and totals are then elementwise, and keys and values need no transposing.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stepwell.ir.analysis.attention import DOT, MIXED, PEAK, TOTAL, Attention
from stepwell.ir.analysis.dots import BF16
from stepwell.ir.analysis.masks import MODERATE_BITS, NEVER, finite_peak, is_hidden
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Load, Tensor, apply, compare, select
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.description import Core
from stepwell.lowering.emit import vector_math
from stepwell.lowering.emit.attention_words import LANE, ROW, Floats, Summand, Words, at, store_of
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.kernel import CpuSchedule
from stepwell.lowering.emit.pieces import Block, Grid
from stepwell.lowering.emit.rows import reduce_row
from stepwell.lowering.emit.tile_reduction import RegisterTile, TileReduction
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer
from stepwell.lowering.multipliers.multiplier import Multiplier

RUN = 16  # the most words that a multiplier is offered for one step
UNROLL = 8  # steps of a product in one loop body


@dataclass(frozen=True)
class AttentionTiles:
    """The register tile of both products, and the blocks, which hold whole tiles."""

    height: int
    lanes: int
    vectors: int
    query_block: int
    key_block: int
    multiplier: Multiplier | None


class AttentionSchedule(CpuSchedule):
    def __init__(self, attention: Attention, tiles: AttentionTiles, core: Core) -> None:
        self._attention, nest = attention, attention.nest
        self._core, self._multiplier = replace(core, vector_bytes=4 * tiles.lanes), tiles.multiplier
        query, value = attention.query_loop, attention.value_loop
        assert query is not None
        self._queries, self._values, self._keys = (nest.sizes[n] for n in (query, value, -1))
        self._loops = [poly.loop(n) for n in (query, value, nest.parallel, nest.parallel + 1)]
        self._batch = attention.batch_loops
        self._height, self._lanes, self._vectors = tiles.height, tiles.lanes, tiles.vectors
        self._width = self._lanes * self._vectors
        self._query_block, self._key_block = tiles.query_block, tiles.key_block
        heads, panels = tuple(nest.sizes[n] for n in self._batch), poly.ceil_div(self._queries, self._width)
        self._grid = Grid(heads, panels, 1, block=(self._query_block // self._width, 1), piece=(1, 1))
        self.tiles, self.fine_tiles = self._grid.tiles, self._grid.fine_tiles

        line = core.line_bytes // 4  # rows are a line longer than they need be, so that they fall in other sets
        across = self._query_block + line
        # All of a matrix unit's tiles have one height, so then the last also has rows that nothing reads.
        has_strips = bool(tiles.multiplier and tiles.multiplier.has_strips)
        self._mixed_rows = poly.estimate(
            poly.ceil_div(self._values, tiles.height) * tiles.height if has_strips else self._values
        )
        self._q, self._sums = (Tensor("f32", (rows, across)) for rows in (attention.features, self._mixed_rows))
        self._k, self._v = (
            Tensor("f32", (self._key_block, size + line)) for size in (attention.features, self._values)
        )
        self._scores, self._state = Tensor("f32", (self._key_block, self._width)), Tensor("f32", (2, across))
        self._largest = Tensor("i32", (3,))  # the bits of the largest query, key and value
        moving = (load for load in _outermost_loads(attention.score) if self._loops[0] in load.loops)
        is_masked = is_hidden(attention.score, PEAK) is not NEVER
        self._may_skip = is_masked and not poly.at_most(self._keys, self._key_block)
        self._masks = {
            load: Tensor(load.type, (self._key_block if self._loops[2] in load.loops else 1, across)) for load in moving
        }
        floats = Floats(self._q, self._k, self._v, self._scores, attention.features, poly.estimate(self._values))
        self._operands: Floats | Words = floats
        if tiles.multiplier and tiles.multiplier.operands == BF16:
            run = max(tiles.multiplier.words(RUN), UNROLL // 2)  # a run is one step, or one unrolled body
            self._operands = Words(floats, run, self._height, has_strips)
        self.scratch = (*self._operands.scratch, self._sums, self._state, self._largest, *self._masks.values())

    def describe(self) -> dict[str, int]:
        return {"rows": self._height, "columns": self._width, "queries": self._query_block, "keys": self._key_block}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        self._grid.emit(code, first, last, lambda block: self._tile(code, block))

    def _lines(self, code: Code, sizes: Shape, *stores: Store) -> None:
        nest = Nest(sizes, len(sizes), stores)
        Lines.of(nest.with_expressions(vector_math.expand(nest.values, self._core)), self._core).emit(code)

    def _queries_in(self, code: Code, block: Block) -> Size:
        if self._query_block == self._width:
            return _length(code, self._queries, self._width, block.first_row)
        count = block.last_row - block.first_row
        if self._queries % self._width == 0:
            return code.variable(code.index(count), 1, self._query_block // self._width) * self._width
        length = poly.minimum(count * self._width, self._queries - block.first_row * self._width)
        return code.variable(code.index(length), 1, self._query_block)

    def _tile(self, code: Code, block: Block) -> None:
        attention, (query, column, key, feature) = self._attention, self._loops
        top, queries = block.first_row * self._width, self._queries_in(code, block)
        fixed = dict(zip(map(poly.loop, self._batch), block.outer))

        def moved(value: Expr, counters: dict[Atom, Size]) -> Expr:
            return expr.substitute([value], fixed | counters)[0]

        self._lines(
            code,
            (attention.features, queries),
            store_of(self._q, moved(attention.query, {feature: ROW, query: top + LANE})),
        )
        self._operands.take_queries(partial(self._lines, code), queries)
        if self._may_skip:
            self._find_largest(code, 0, self._q, (attention.features, queries))
        zero, whole = expr.const(0, "f32"), self._query_block
        self._lines(code, (self._values, whole), store_of(self._sums, zero))
        self._lines(code, (2, whole), store_of(self._state, select(expr.before(ROW, 1), -math.inf, zero)))

        def key_block(number: Size) -> None:
            start, keys = number * self._key_block, _length(code, self._keys, self._key_block, number)
            self._lines(
                code,
                (keys, attention.features),
                store_of(self._k, moved(attention.key, {key: start + ROW, feature: LANE})),
            )
            self._lines(
                code, (keys, self._values), store_of(self._v, moved(attention.value, {key: start + ROW, column: LANE}))
            )
            self._operands.take_keys(partial(self._lines, code), keys)
            here = {key: start + ROW, query: top + LANE}
            for load, copy in self._masks.items():
                self._lines(code, (keys if key in load.loops else 1, queries), store_of(copy, moved(load, here)))
            copies = {e: at(copy, key.poly if key in e.loops else 0, query.poly) for e, copy in self._masks.items()}
            local = {moved(copy, here): at(copy.tensor, ROW if key in e.loops else 0) for e, copy in copies.items()}
            self._block(code, _replaced(moved(_replaced(attention.score, copies), here), local), queries, keys)

        code.repeat(0, poly.ceil_div(self._keys, self._key_block), key_block)
        self._finish(code, fixed, top, queries)

    def _find_largest(self, code: Code, slot: int, tensor: Tensor, sizes: Shape) -> None:
        """Keep the bits of an operand's largest magnitude. A mask does not hide a huge one, an infinity or a NaN."""
        bits, most = apply("arith.bitcast", at(tensor), type="i32") & (2**31 - 1), Accumulator(0, "i32")
        update, store = apply("arith.maxsi", most, bits), Store(self._largest, slot, most)
        reduce_row(code, Nest(sizes, 0, (store,), (update,), (most.like(0),)), self._core)

    def _block(self, code: Code, score: Expr, queries: Size, keys: Size) -> None:
        hidden = is_hidden(score, at(self._state, 0))
        if self._may_skip:
            self._find_largest(code, 1, self._k, (keys, self._attention.features))
            self._find_largest(code, 2, self._v, (keys, self._values))

        def run(panel: Size) -> None:
            group = [
                Lanes(poly.loop(1), panel * self._width + n * self._lanes, self._lanes) for n in range(self._vectors)
            ]
            if self._may_skip:
                is_skipped = self._is_skipped(code, hidden, group, keys)
                code.when(is_skipped, lambda: None, lambda: self._panel(code, score, group, keys))
            else:
                self._panel(code, score, group, keys)

        code.repeat(0, poly.ceil_div(queries, self._width), run)

    def _is_skipped(self, code: Code, hidden: Expr, group: list[Lanes], keys: Size) -> Value:
        """Whether a mask hides a whole panel. Its first and last keys are tested first, which settles most."""
        (update,) = vector_math.expand([Accumulator(0, "i1") & hidden], self._core)

        def tested(row: Size, totals: list[Value]) -> list[Value]:
            for lanes in group:
                totals = [Vectorizer(code).vector(update, Point({poly.loop(0): row}, lanes, tuple(totals)))]
            return totals

        def every(totals: list[Value]) -> list[Value]:
            kind = build.parse_attribute("#vector.kind<and>")
            return [build.value("vector.reduction", totals, "i1", kind=kind)] if self._lanes > 1 else totals

        query, key, value = (compare("lt", expr.load(self._largest, (3,), [n]), MODERATE_BITS) for n in range(3))
        ends = tested(0, tested(keys - 1, [Vectorizer(code).vector(query & key & value, Point({}, group[0]))]))
        (may_be,) = every(ends)
        return code.choose(may_be, lambda: every(code.fold(1, keys - 1, ends, tested)), lambda: [may_be])[0]

    def _panel(self, code: Code, score: Expr, group: list[Lanes], keys: Size) -> None:
        core, height, lane = self._core, self._height, LANE - group[0].start
        scores, peak, total = at(self._scores, ROW, lane), at(self._state, 0), at(self._state, 1)

        def over_keys(start: Expr, update: Expr, stored: Expr | None, given: Sequence[Value] = ()) -> list[Value]:
            """Reduce over the keys, storing a value for each. The total is accumulator 0, and `given` is 1."""
            update, *values = vector_math.expand([update, *filter(None, [stored])], core)

            def body(row: Size, totals: list[Value]) -> list[Value]:
                points = [
                    Point({poly.loop(0): row}, lanes, (totals[n], *given[n : n + 1])) for n, lanes in enumerate(group)
                ]
                vectorizer = Vectorizer(code)
                totals = [vectorizer.vector(update, point) for point in points]
                vectorizer.store([Store(self._scores, scores.offset, value) for value in values], points)
                return totals

            return code.scan(0, keys, across(start), body)

        def across(value: Expr, *given: Sequence[Value]) -> list[Value]:
            (value,) = vector_math.expand([value], core)
            return [
                Vectorizer(code).vector(value, Point({}, lanes, tuple(values))) for lanes, *values in zip(group, *given)
            ]

        def keep(load: Load, values: Sequence[Value]) -> None:
            for lanes, value in zip(group, values):
                code.write(load.tensor, Point({}, lanes).at(load.offset), value, lanes.width)

        first, second = Accumulator(0, "f32"), Accumulator(1, "f32")
        dots = self._operands.scoring(), Store(self._scores, scores.offset, first)
        code.repeat(
            0,
            poly.ceil_div(keys, height),
            lambda n: self._multiply(code, n * height, height, group, *dots),
        )
        (score,) = expr.replace([score], {DOT: scores})
        is_kept = len(expr.walk([score])) > 3  # a mere scale is applied again instead
        # A NaN does not become the peak, but its power makes the total one.
        peaks = over_keys(peak, select(compare("gt", score, first), score, first), score if is_kept else None)
        shifts = across(finite_peak(first), peaks)
        scales = across(vector_math.exp_at_most_one(peak - first), shifts)
        power = vector_math.exp_at_most_one((scores if is_kept else score) - second)
        keep(total, across(total * first + second, scales, over_keys(first.like(0), first + power, power, shifts)))
        keep(peak, peaks)

        sums = at(self._sums)
        mixed = (
            self._operands.mixing(partial(self._lines, code), keys, lane),
            Store(self._sums, sums.offset, sums * second + first),
        )
        whole, rest = divmod(self._mixed_rows, height)
        code.repeat(0, whole, lambda n: self._multiply(code, n * height, height, group, *mixed, scales))
        if rest:
            self._multiply(code, whole * height, rest, group, *mixed, scales)

    def _multiply(
        self,
        code: Code,
        top: Size,
        height: int,
        group: list[Lanes],
        product: Summand,
        store: Store,
        scales: Sequence[Value] = (),
    ) -> None:
        """Sum a product over one register tile, and store it.

        In the store, the first accumulator is the sum, and the second is the scale of its lanes.
        """
        tile = RegisterTile([{poly.loop(0): top + row} for row in range(height)], group)
        update, fuse = Accumulator(0, "f32") + product.term, partial(vector_math.fused, has_fma=self._core.has_fma)
        loops = {poly.loop(number): size for number, size in enumerate(product.sizes, 2)}
        unroll = 1 if self._multiplier and self._multiplier.tile else UNROLL  # its steps are long already
        reduction = TileReduction(tile, loops, (update,), self._multiplier, unroll, None, fuse)
        sums = reduction.emit(code, tile.evaluate(code, [update.like(0)]))
        totals = [value for pair in zip(sums, itertools.cycle(scales)) for value in pair] if scales else sums
        Vectorizer(code).store([store], tile.points(totals))

    def _finish(self, code: Code, fixed: dict[Atom, Size], top: Size, queries: Size) -> None:
        attention, (query, column, *_) = self._attention, self._loops
        peak, total, sums = at(self._state, 0), at(self._state, 1), at(self._sums)
        shift, result = expr.substitute([attention.shift, attention.result], fixed | {query: top + LANE})
        # The source subtracts its own function of the peak. Where that is minus infinity, this makes its NaNs.
        correction = apply("math.exp", finite_peak(peak) - expr.replace([shift], {PEAK: peak})[0])
        self._lines(
            code,
            (1, queries),
            Store(self._state, total.offset, total * correction),
            Store(self._state, peak.offset, correction),
        )
        (result,) = expr.replace([result], {MIXED: sums * peak, TOTAL: total})
        self._lines(code, (self._values, queries), store_of(self._sums, select(expr.before(0, self._keys), result, 0)))
        # Lines run along the result's innermost dimension, which is the queries if a head is too narrow for a vector.
        is_by_queries = attention.query_loop == attention.nest.parallel - 1
        at_query, at_column = (LANE, ROW) if is_by_queries else (ROW, LANE)
        counters = fixed | {query: top + at_query, column: at_column}
        values = expr.replace(
            expr.substitute(attention.nest.values, counters), {MIXED: at(self._sums, at_column, at_query)}
        )
        stores = (
            Store(store.tensor, poly.substitute(store.offset, counters), value)
            for store, value in zip(attention.nest.stores, values)
        )
        self._lines(code, (self._values, queries) if is_by_queries else (queries, self._values), *stores)


def _outermost_loads(value: Expr) -> list[Load]:
    """The loads whose values are used, without those that only compute an index."""
    if isinstance(value, Load):
        return [value]
    return list(dict.fromkeys(load for arg in value.args for load in _outermost_loads(arg)))


def _replaced(value: Expr, loads: Mapping[Any, Expr]) -> Expr:
    """Replace loads from the top down, so that one is found whatever its index reads."""
    if value in loads or not isinstance(value, Apply):
        return loads.get(value, value)
    return Apply(value.name, value.type, tuple(_replaced(arg, loads) for arg in value.args), value.attributes)


def _length(code: Code, size: Size, block: int, number: Size) -> Size:
    """The length of the block `number` of a loop. It is known to be no shorter than the last block."""
    if isinstance(size, int) and (size <= block or size % block == 0):
        return min(size, block)
    return code.variable(
        code.index(poly.minimum(size - number * block, block)), size % block if isinstance(size, int) else 1, block
    )
