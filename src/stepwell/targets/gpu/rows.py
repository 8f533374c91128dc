"""Schedule reductions and norms of rows: a group of threads takes a row, and each thread some vectors of it.

Only the results of reductions pass between threads. An intermediate row is computed again where it is read, and if
the row is short enough to unroll, that is the same value and stays in registers.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.accumulate import Accumulation
from stepwell.lowering.emit.vector_math import fused
from stepwell.lowering.emit.vectorizer import ANYWHERE, Point, Vectorizer, placeholder
from stepwell.targets.gpu.code import ThreadCode, lanes_of
from stepwell.targets.gpu.description import Gpu, power_of_two_above, powers_of_two
from stepwell.targets.gpu.points import THREADS, accumulate, blocking_for, combine, combiner_of
from stepwell.targets.gpu.units import Units, most_lanes

UNROLLED_TURNS = 4


@dataclass(frozen=True)
class RowSchedule:
    nests: Sequence[tuple[Nest, int]]  # each with the number of its first loops, which choose the row
    rows: Size
    outputs: set[Tensor]
    gpu: Gpu
    narrowest_type: str  # of the loads
    lanes: int  # the most in a vector
    group: int  # the threads that take one row

    @property
    def threads(self) -> int:
        return max(THREADS, self.group)

    @property
    def blocks(self) -> Size:
        return poly.ceil_div(self.rows, self.threads // self.group)

    def describe(self) -> dict[str, int]:
        return {"threads_per_row": self.group, "lanes": self.lanes}

    def units(self, nest: Nest) -> Units:
        width = self.gpu.width(nest.sizes[-1], self.narrowest_type, self.lanes) if nest.sizes else 1
        return Units.of(nest, range(len(nest.sizes)), width)

    def emit(self, code: ThreadCode) -> None:
        # Threads beyond the last row repeat it, since all must reach the barriers.
        number = code.block * (self.threads // self.group) + code.thread // self.group
        row = _Row(code, self.group, code.name(code.thread % self.group))
        number = code.name(poly.minimum(number, self.rows - 1))
        outers: dict[Shape, list[Size]] = {}
        known: dict[Tensor, tuple[Shape, Expr]] = {}
        for whole, outer in self.nests:
            sizes = whole.sizes[:outer]
            if sizes not in outers:
                outers[sizes] = [code.name(index) for index in poly.delinearize(number, sizes)]
            nest = _recomputing(whole.inside(outers[sizes]), known)
            if nest.update or not nest.sizes:
                nest = row.settle(nest, row.reduce(nest, self.units(nest)) if nest.update else ())
            known.update((store.tensor, (nest.sizes, store.value)) for store in nest.stores)
            stores = tuple(store for store in nest.stores if store.tensor in self.outputs)
            if stores:
                row.store(replace(nest, stores=stores), self.units(nest))


def row_schedules(nests: Sequence[Nest], rows: Size, outputs: set[Tensor], gpu: Gpu) -> list[RowSchedule]:
    """All the schedules of some nests that share their rows, with the default first."""
    made = {store.tensor: store.tensor for nest in nests for store in nest.stores}
    split = []
    for whole in nests:
        boundary = whole.with_boundary(rows)
        assert boundary, "the nests share their rows"
        nest, outer = boundary
        split.append((nest.within_row(outer, made).coalesced(outer), outer))
    type = min((load.type for nest in nests for load in nest.loads), key=expr.byte_width, default="f32")
    widest = RowSchedule(split, rows, outputs, gpu, type, most_lanes(nests), 1)
    units = [widest.units(nest.inside([0] * outer)) for nest, outer in split]
    longest, lanes = max(poly.estimate(each.count) for each in units), max(each.width for each in units)
    turns = 1 if poly.estimate(rows) * longest <= gpu.threads else UNROLLED_TURNS
    group = min(gpu.most_threads, power_of_two_above(max(-(-longest // turns), min(longest, 32))))
    choices = itertools.product(reversed(powers_of_two(1, lanes)), powers_of_two(1, gpu.most_threads))
    return [replace(widest, lanes=lanes, group=group) for lanes, group in [(lanes, group), *choices]]


def _recomputing(nest: Nest, known: dict[Tensor, tuple[Shape, Expr]]) -> Nest:
    def rule(part: Expr) -> Expr:
        if isinstance(part, Load) and part.tensor in known:
            sizes, value = known[part.tensor]
            return expr.substitute([value], poly.bind_loops(poly.delinearize(part.offset, sizes)))[0]
        return part

    return nest.with_expressions(expr.rewrite(nest.expressions, rule))


class _Row:
    def __init__(self, code: ThreadCode, group: int, member: Size) -> None:
        self._code, self._group, self._member = code, group, member
        self._unrolled = Vectorizer(code)  # for all that is outside loops
        self._points: dict[tuple[Units, Size], Point] = {}

    def _is_unrolled(self, units: Units) -> bool:
        return isinstance(units.count, int) and units.count <= UNROLLED_TURNS * self._group

    def _vectorizer(self, units: Units) -> Vectorizer:
        return self._unrolled if self._is_unrolled(units) else Vectorizer(self._code, self._unrolled.given)

    def _point(self, units: Units, number: Size) -> Point:
        if not self._is_unrolled(units):
            return units.point(self._code, number)
        if (units, number) not in self._points:
            self._points[units, number] = units.point(self._code, number)
        return self._points[units, number]

    def reduce(self, nest: Nest, units: Units) -> tuple[Value]:
        code, combiner = self._code, combiner_of(nest)
        neutral, join = idioms.identity(combiner), functools.partial(combine, combiner)
        assert neutral is not None

        def step(positions: Sequence[Shape], totals: list[Value]) -> list[Value]:
            vectorizer, (total,) = self._vectorizer(units), totals

            def update(number: Size) -> Value:
                return vectorizer.vector(fused(combiner), replace(self._point(units, number), accumulators=(total,)))

            for (turn,) in positions:
                total = accumulate(code, turn * self._group + self._member, units.count, total, update)
            return [total]

        start = Vectorizer(code).spread(self._unrolled.vector(neutral, ANYWHERE), units.width, neutral.type)
        unroll = UNROLLED_TURNS * (1 if self._is_unrolled(units) else 2)
        turns = poly.ceil_div(units.count, self._group)
        (total,) = Accumulation(code, step, unroll, blocking_for(nest)).run((turns,), [start])
        total = code.combine_across(functools.reduce(join, lanes_of(total)), join, self._group)
        return (total if nest.init[0] is neutral else join(total, self._unrolled.vector(nest.init[0], ANYWHERE)),)

    def settle(self, nest: Nest, totals: tuple[Value, ...]) -> Nest:
        """Compute a nest that has one result for the row, and return one that merely stores those."""
        stores = [replace(store, value=placeholder(store.value.type)) for store in nest.stores]
        for old, new in zip(nest.stores, stores):
            self._unrolled.given[new.value] = self._unrolled.vector(old.value, replace(ANYWHERE, accumulators=totals))
        return Nest((), 0, tuple(stores))

    def store(self, nest: Nest, units: Units) -> None:
        code = self._code

        def turn(number: Size) -> None:
            last = poly.minimum(number * self._group + self._member, units.count - 1)
            self._vectorizer(units).store(nest.stores, [self._point(units, last)])

        turns = poly.ceil_div(units.count, self._group)
        if not nest.sizes:
            code.when_less(
                self._member, 1, lambda: Vectorizer(code, self._unrolled.given).store(nest.stores, [ANYWHERE])
            )
        elif self._is_unrolled(units):
            for number in range(poly.estimate(turns)):
                turn(number)
        else:
            code.repeat(0, turns, turn)
