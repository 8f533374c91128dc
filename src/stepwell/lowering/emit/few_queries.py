"""Schedule an attention that has few queries, as a step of decoding has. Its time goes to reading keys and values.

for head:                                 # what a thread takes: all the rows of queries that share their keys
    find the first and the last key that the mask does not hide
    for tile of rows, for key between those:
        scores = queries x key            # features lie along the lanes, which are then added up
    for row: weights = exp(scores - peak)
    for tile of rows, for key between those:
        sums += weights x value
    store(sums / total)

Keys and values are read where they lie. `graph/split_attention.py` makes each block of a long cache one more head.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.attention import DOT, MIXED, PEAK, TOTAL, Attention, stored_operand
from stepwell.ir.analysis.masks import NEVER, is_hidden
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Expr, Index, Tensor, apply, select
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import extract, shuffle
from stepwell.lowering.description import Core
from stepwell.lowering.emit import vector_math
from stepwell.lowering.emit.accumulate import Accumulation
from stepwell.lowering.emit.attention_words import at
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.rows import reduce_row
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.tile_reduction import RegisterTile, TileReduction
from stepwell.lowering.emit.vectorizer import ANYWHERE, Lanes, Point, Vectorizer

UNROLLED_VECTORS = 8  # of features, in one loop body
_LINE = poly.loop(0).poly  # the counter of a nest that has one loop
_SUM = Accumulator(0, "f32")


@dataclass(frozen=True)
class FewQueryTiles:
    height: int  # the rows of queries that go through the keys together
    lanes: int
    vectors: int  # of each row's sums
    keys: int  # whose scores are computed together
    prefetch: bool


class FewQuerySchedule:
    def __init__(self, attention: Attention, outputs: set[Tensor], tiles: FewQueryTiles, core: Core) -> None:
        """`outputs` may hold the tensors of the peaks and the totals, beside the attention's results."""
        self._attention, self._tiles, nest = attention, tiles, attention.nest
        self._core = replace(core, vector_bytes=4 * tiles.lanes)
        self._key, self._feature = poly.loop(nest.parallel), poly.loop(nest.parallel + 1)
        self._column, self._columns = poly.loop(attention.value_loop), nest.sizes[attention.value_loop]
        self._keys, self._row_sizes = nest.sizes[-1], [nest.sizes[number] for number in attention.row_loops]
        self._rows = poly.estimate(attention.query_count)
        self._heads = [nest.sizes[number] for number in attention.batch_loops]
        self.tiles = poly.product(self._heads)
        self._partials = {load: role for role, load in attention.statistics.items() if load.tensor in outputs}

        self._queries = Tensor("f32", (self._rows, math.ceil(attention.features / tiles.lanes) * tiles.lanes))
        self._scores = Tensor("f32", (self._rows, poly.ceil_div(self._keys + tiles.keys, tiles.lanes) * tiles.lanes))
        self._sums, self._statistics = Tensor("f32", (self._rows, self._columns)), Tensor("f32", (self._rows, 2))
        self._visible = Tensor("i32", (2,))
        self.scratch = self._queries, self._scores, self._sums, self._statistics, self._visible

    def describe(self) -> dict[str, int]:
        return {"rows": self._tiles.height, "columns": self._tiles.lanes * self._tiles.vectors}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        code.repeat(first, last, lambda number: self._head(code, number))

    def _head(self, code: Code, number: Size) -> None:
        attention = self._attention
        head = dict(zip(map(poly.loop, attention.batch_loops), map(code.name, poly.delinearize(number, self._heads))))

        def counters_at(row: Size) -> dict[Atom, Size]:
            return head | dict(zip(map(poly.loop, attention.row_loops), poly.delinearize(row, self._row_sizes)))

        def each_row(body: Callable[[Size, dict[Atom, Size]], None]) -> None:
            code.repeat(0, self._rows, lambda row: body(row, counters_at(row)))

        def each_tile(body: Callable[[list[Size]], None]) -> None:
            height = self._tiles.height
            whole, rest = divmod(self._rows, height)
            code.repeat(0, whole, lambda tile: body([tile * height + row for row in range(height)]))
            if rest:
                body([whole * height + row for row in range(rest)])

        each_row(partial(self._copy_query, code))
        start, count = self._visible_keys(code, counters_at)
        each_tile(partial(self._score, code, head, start, count))
        # If all keys are hidden, one of them stands for the others, and gives the zero or the NaN that they would.
        weighed = code.name(poly.minimum(poly.maximum(count, 1), self._keys))
        each_row(partial(self._weigh, code, start, weighed))
        each_tile(partial(self._mix, code, head, start, count))
        each_row(partial(self._finish, code))

    def _line(self, code: Code, count: Size, *stores: Store) -> None:
        Lines.of(vector_math.with_vector_math(Nest((count,), 1, stores), self._core), self._core).emit(code)

    def _reduce(self, code: Code, sizes: Shape, combiner: str, term: Expr, into: expr.Load) -> None:
        total = Accumulator(0, term.type)
        update = expr.Apply(f"arith.{combiner}", term.type, (total, term), ())
        start = idioms.identity(update)
        assert start is not None
        nest = Nest(sizes, 0, (Store(into.tensor, into.offset, total),), (update,), (start,))
        reduce_row(code, vector_math.with_vector_math(nest, self._core), self._core)

    def _copy_query(self, code: Code, row: Size, counters: dict[Atom, Size]) -> None:
        """Copy a query, with zeros up to a whole vector. Its first score is 0 until a key is found to be visible."""
        features, (_, width) = self._attention.features, self._queries.shape
        (query,) = expr.substitute([self._attention.query], counters | {self._feature: _LINE})
        self._line(code, features, _store(self._queries, row, _LINE, query))
        self._line(code, width - features, _store(self._queries, row, features + _LINE, query.like(0)))
        code.write(self._scores, at(self._scores, row, 0).offset, code.constant(0, "f32"))

    def _visible_keys(self, code: Code, counters_at: Callable[[Size], dict[Atom, Size]]) -> tuple[Size, Size]:
        """The first key that any row can see, and how many there are up to the last. With none, both are 0."""
        hidden = is_hidden(self._attention.score, expr.const(-math.inf, "f32"))
        if hidden is NEVER:
            return 0, self._keys
        row, key = poly.counters(2)
        rows = 1 if hidden.loops.isdisjoint(map(poly.loop, self._attention.row_loops)) else self._rows
        (hidden,) = expr.substitute([hidden], counters_at(row) | {self._key: key})
        position = apply("arith.index_cast", Index(key), type="i32")
        first, end = (expr.load(self._visible, (2,), [slot]) for slot in range(2))
        self._reduce(code, (rows, self._keys), "minsi", select(hidden, 2**31 - 1, position), first)
        self._reduce(code, (rows, self._keys), "maxui", select(hidden, 0, position + 1), end)
        start = select(expr.compare("lt", first, end), first, 0)
        most = poly.interval(self._keys)[1]
        values = (
            Vectorizer(code).scalar(apply("arith.index_cast", e, type="index"), ANYWHERE) for e in (start, end - start)
        )
        start_variable, count_variable = (code.variable(value, 0, most) for value in values)
        return start_variable, count_variable

    def _score(self, code: Code, head: dict[Atom, Size], start: Size, count: Size, rows: list[Size]) -> None:
        """Store the products of some rows' queries with each visible key. Past the last, that one is taken again."""
        attention, lanes, together = self._attention, self._tiles.lanes, self._tiles.keys
        whole, rest = divmod(attention.features, lanes)
        updates = [
            vector_math.fused(_SUM + at(self._queries, row, self._feature.poly) * attention.key, self._core.has_fma)
            for row in rows
        ]

        def group(number: Size) -> None:
            first = number * together
            keys = [
                start + code.name(poly.minimum(first + key, count - 1) if key else first) for key in range(together)
            ]
            for key in keys:
                self._prefetch(code, attention.value, head | {self._key: key}, self._column, self._columns)

            def add(vectors: Sequence[Lanes], totals: list[Value]) -> list[Value]:
                vectorizer = Vectorizer(code)
                for vector in vectors:
                    cells = ((update, key) for update in updates for key in keys)
                    totals = [
                        vectorizer.vector(update, Point(head | {self._key: key}, vector, (total,)))
                        for (update, key), total in zip(cells, totals)
                    ]
                return totals

            def step(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
                return add([Lanes(self._feature, vector * lanes, lanes) for (vector,) in positions], totals)

            zero = Vectorizer(code).spread(code.constant(0, "f32"), lanes, "f32")
            totals = Accumulation(code, step, UNROLLED_VECTORS, None).run((whole,), [zero] * (len(rows) * together))
            totals = add([Lanes(self._feature, whole * lanes, lanes, rest)] if rest else [], totals)
            for place, row in enumerate(rows):
                sums = _lane_sums(totals[place * together : (place + 1) * together], lanes)
                code.write(self._scores, at(self._scores, row, first).offset, sums, together)

        code.repeat(0, poly.ceil_div(count, together), group)

    def _weigh(self, code: Code, start: Size, count: Size, row: Size, counters: dict[Atom, Size]) -> None:
        """Turn a row's products into its weights, not yet divided by their total, and keep its peak and its total."""
        scores, (peak, total) = at(self._scores, row, _LINE), (at(self._statistics, row, slot) for slot in range(2))
        moved = expr.substitute([self._attention.score, self._attention.shift], counters | {self._key: start + _LINE})
        score, shift = expr.replace(moved, {DOT: scores, PEAK: peak})
        self._line(code, count, _store(self._scores, row, _LINE, score))
        self._reduce(code, (count,), "maximumf", scores, peak)
        self._line(code, count, _store(self._scores, row, _LINE, apply("math.exp", scores - shift)))
        self._reduce(code, (count,), "addf", scores, total)

    def _mix(self, code: Code, head: dict[Atom, Size], start: Size, count: Size, rows: list[Size]) -> None:
        """Store the sums of the visible values, each times its weight in each of some rows."""
        attention, key, row = self._attention, self._key, self._feature  # that loop is free to count the rows
        (value,) = expr.substitute([attention.value], {key: start + key.poly})
        update = _SUM + at(self._scores, row.poly, key.poly) * value
        fuse = partial(vector_math.fused, has_fma=self._core.has_fma)

        def fetch_next_keys(steps: Sequence[dict[Atom, Size]]) -> None:
            for step in steps:
                ahead = head | {key: start + step[key] + self._keys}
                self._prefetch(code, attention.key, ahead, self._feature, attention.features)

        def columns(vectors: list[Lanes]) -> None:
            tile = RegisterTile([head | {row: number} for number in rows], vectors)
            reduction = TileReduction(tile, {key: count}, (update,), None, 1, None, fuse, fetch_next_keys)
            sums = reduction.emit(code, tile.evaluate(code, [update.like(0)]))
            Vectorizer(code).store([_store(self._sums, row.poly, self._column.poly, _SUM)], tile.points(sums))

        Sweep(self._column, self._columns, self._tiles.lanes, self._tiles.vectors).emit(code, columns)

    def _prefetch(self, code: Code, operand: Expr, counters: dict[Atom, Size], along: Atom, count: Size) -> None:
        """Fetch one key or value, so that memory stays busy with the one kind while the other is multiplied."""
        load = stored_operand(operand)
        if self._tiles.prefetch and load and not load.args:
            for first in range(0, poly.estimate(count), self._core.line_bytes // expr.byte_width(load.type)):
                code.prefetch(load.tensor, poly.substitute(load.offset, counters | {along: first}), level=2)

    def _finish(self, code: Code, row: Size, counters: dict[Atom, Size]) -> None:
        nest = self._attention.nest
        kept: dict[Expr, expr.Load] = {PEAK: at(self._statistics, row, 0), TOTAL: at(self._statistics, row, 1)}
        counters = counters | {self._column: _LINE}
        (result,) = expr.substitute([self._attention.result], counters)
        (result,) = expr.replace([result], {MIXED: at(self._sums, row, _LINE), **kept})
        values = expr.replace(
            expr.substitute(nest.values, counters), {MIXED: select(expr.before(0, self._keys), result, 0)}
        )
        offsets = (poly.substitute(store.offset, counters) for store in nest.stores)
        self._line(code, self._columns, *map(Store, (store.tensor for store in nest.stores), offsets, values))
        for load, role in self._partials.items():
            code.write(
                load.tensor, poly.substitute(load.offset, counters), code.read(self._statistics, kept[role].offset)
            )


def _store(tensor: Tensor, row: Size, column: Size, value: Expr) -> Store:
    return Store(tensor, at(tensor, row, column).offset, value)


def _lane_sums(vectors: list[Value], lanes: int) -> Value:
    """The sum of each vector's lanes, as one vector, or a scalar for one. Their number is a power of two up to `lanes`.

    Each round adds the two halves of every run of lanes that belongs to one sum, and joins two vectors into one.
    """
    count, run = len(vectors), lanes
    while run > 1:
        pairs = list(zip(vectors[::2], vectors[1::2])) or [(vectors[0], vectors[0])]
        width = vectors[0].type.shape[0] * (2 if len(vectors) > 1 else 1)
        run //= 2
        low = [lane for lane in range(width) if lane // run % 2 == 0]
        halves = [[shuffle(a, b, [lane + by for lane in low], "f32") for by in (0, run)] for a, b in pairs]
        vectors = [build.value("arith.addf", pair, pair[0].type) for pair in halves]
    return extract(vectors[0], 0, "f32") if count == 1 and lanes > 1 else vectors[0]
