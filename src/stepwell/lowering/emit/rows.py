"""Schedule kernels that work line by line: elementwise operations, and the reductions and norms of rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Apply, Tensor
from stepwell.ir.loops.nest import Nest, Store
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import extract, shuffle
from stepwell.lowering.description import Core
from stepwell.lowering.emit.accumulate import Accumulation, blocking_for
from stepwell.lowering.emit.code import Code, inner_symbol, vector_type
from stepwell.lowering.emit.elementwise import Lines
from stepwell.lowering.emit.kernel import CpuSchedule, Schedule
from stepwell.lowering.emit.pieces import FINE_PER_PIECE, Runs
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer


def _cost(nest: Nest) -> Size:
    return poly.product(nest.sizes) * (len(nest.parts) + 2)


class ElementwiseSchedule(CpuSchedule):
    """Deal out a nest with no reduction: several short lines make a piece, and a long one is cut into several."""

    scratch = ()

    def __init__(self, lines: Lines, work_per_piece: int) -> None:
        self.lines, (nest, sweep), *others = lines, *lines.segments
        groups = max(1, work_per_piece // FINE_PER_PIECE // (sweep.span * (len(nest.parts) + 2)))
        # How many groups of vectors make a unit of a line, if lines are long enough to be shared among threads.
        self._groups = None if others or poly.at_most(sweep.groups, groups) else groups
        self._units = lines.outer + ((poly.ceil_div(sweep.groups, groups),) if self._groups else ())
        length = poly.minimum(lines.nest.sizes[-1], groups * sweep.span) if self._groups else lines.nest.sizes[-1]
        self._runs = Runs(poly.product(self._units), length * (len(lines.nest.parts) + 2), work_per_piece)
        self.tiles, self.fine_tiles = self._runs.tiles, self._runs.fine_tiles

    def describe(self) -> dict[str, int]:
        return {"lanes": self.lines.width}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        def unit(number: Size) -> None:
            index = tuple(map(code.name, poly.delinearize(number, self._units)))
            if self._groups:
                self.lines.emit_line(code, index[:-1], index[-1] * self._groups, (index[-1] + 1) * self._groups)
            else:
                self.lines.emit_line(code, index)

        self._runs.emit(code, first, last, unit)


@dataclass(frozen=True)
class Rows:
    """Nests that share their rows, with what passes between them in rows of scratch."""

    count: Size
    nests: Sequence[tuple[Nest, int]]  # each with how many of its loops choose the row
    scratch: tuple[Tensor, ...]

    def product_row(self) -> Nest:
        """One row of the only reduction, in which `row_symbols` say which."""
        ((nest, outer),) = (pair for pair in self.nests if pair[0].update)
        return nest.inside([symbol.poly for symbol in row_symbols(nest, outer)])


def row_symbols(nest: Nest, outer: int) -> list[Atom]:
    return [inner_symbol(number, size) for number, size in enumerate(nest.sizes[:outer])]


def split_rows(nests: Sequence[Nest], rows: Size, outputs: set[Tensor]) -> Rows:
    parts: list[tuple[Nest, int]] = []
    local: dict[Tensor, Tensor] = {}
    for whole in nests:
        split = whole.with_boundary(rows)
        assert split, "the nests share their rows"
        nest, outer = split
        for store in nest.stores:
            if store.tensor not in outputs:
                local[store.tensor] = Tensor(store.tensor.type, nest.sizes[outer : nest.parallel])
        nest = _within_scratch(nest, outer, local).coalesced(outer)
        merged = nest.coalesced(0, outer)
        parts.append((merged, outer - (len(nest.sizes) - len(merged.sizes))))
    return Rows(rows, parts, tuple(local.values()))


class RowSchedule(CpuSchedule):
    """Run each nest in turn on one row. If the one reduction is a `product`, that has the schedule of its row."""

    def __init__(self, rows: Rows, core: Core, work_per_piece: int, product: Schedule | None = None) -> None:
        self._nests, self._core, self._product = rows.nests, core, product
        self.scratch = (*rows.scratch, *(product.scratch if product else ()))
        costs = (_cost(replace(nest, sizes=nest.sizes[outer:])) + 16 * core.lanes("f32") for nest, outer in self._nests)
        self._runs = Runs(rows.count, sum(costs), work_per_piece)
        self.tiles, self.fine_tiles = self._runs.tiles, self._runs.fine_tiles

    def describe(self) -> dict[str, int]:
        return {"lanes": self._core.lanes(self._nests[0][0].stores[0].tensor.type)}

    def emit(self, code: Code, first: Size, last: Size) -> None:
        def row(number: Size) -> None:
            for whole, outer in self._nests:
                index = [code.name(at) for at in poly.delinearize(number, whole.sizes[:outer])]
                if whole.update and self._product:
                    with code.binding(dict(zip(row_symbols(whole, outer), index))):
                        self._product.emit(code, 0, self._product.tiles)
                elif (nest := whole.inside(index)).update:
                    code.each(nest.shape, lambda part: reduce_row(code, nest.inside(part), self._core))
                else:
                    Lines.of(nest, self._core).emit(code)

        self._runs.emit(code, first, last, row)


def _within_scratch(nest: Nest, outer: int, local: dict[Tensor, Tensor]) -> Nest:
    """Read and write some tensors as `local` rows of scratch."""
    first_row, nest = poly.bind_loops([0] * outer), nest.within_row(outer, local)
    stores = (
        Store(local[s.tensor], poly.substitute(s.offset, first_row), s.value) if s.tensor in local else s
        for s in nest.stores
    )
    return replace(nest, stores=tuple(stores))


def reduce_row(code: Code, nest: Nest, core: Core) -> None:
    """Reduce in several vectors side by side, then across their lanes, and finish the one result."""
    (combiner,) = nest.update
    assert isinstance(combiner, Apply)
    neutral, update, type = idioms.identity(combiner), fused(combiner, core.has_fma), combiner.type
    assert neutral is not None
    loop, width, count = poly.loop(len(nest.sizes) - 1), core.lanes(type), nest.sizes[-1]
    if isinstance(count, int):
        width = min(width, 1 << max(count - 1, 0).bit_length())
    # Several accumulators hide the latency of the combiner, unless computing a term already takes as long.
    vectors = max(1, min(core.latency, poly.estimate(count) // width, 64 // len(nest.parts)))
    sweep, anywhere = Sweep(loop, count, width, vectors), Point({}, Lanes(loop, 0, 1))

    def main(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
        vectorizer = Vectorizer(code)
        for *outer, group in positions:
            points = [
                Point(poly.bind_loops(outer), lanes, (total,)) for lanes, total in zip(sweep.group(group), totals)
            ]
            totals = [vectorizer.vector(update, point) for point in points]
        return totals

    def tail(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
        vectorizer, (total,) = Vectorizer(code), totals
        for *outer, number in positions:
            lanes = sweep.masked(number)
            new, mask = (
                vectorizer.vector(update, Point(poly.bind_loops(outer), lanes, (total,))),
                vectorizer.mask(lanes),
            )
            total = new if mask is None else build.value("arith.select", [mask, new, total], total.type)
        return [total]

    def combine(a: Value, b: Value) -> Value:
        return build.apply(combiner, [a, b], str(a.type))

    blocking = blocking_for(nest.update, is_contraction=False)
    start = Vectorizer(code).vector(neutral, Point({}, Lanes(loop, 0, width)))
    totals = Accumulation(code, main, 1, blocking).run((*nest.sizes[:-1], count // sweep.span), [start] * vectors)
    total = functools.reduce(combine, totals)
    (total,) = Accumulation(code, tail, vectors, blocking).run((*nest.sizes[:-1], sweep.tail_vectors), [total])
    for step in (1 << power for power in reversed(range(width.bit_length() - 1))):
        total = combine(total, shuffle(total, total, [lane ^ step for lane in range(width)], type))
    total = extract(total, 0, type) if str(total.type) != vector_type(1, type) else total
    vectorizer = Vectorizer(code)
    if nest.init[0] is not neutral:
        total = combine(total, vectorizer.vector(nest.init[0], anywhere))
    vectorizer.store(nest.stores, [replace(anywhere, accumulators=(total,))])
