"""The kernels of a scatter. None needs atomics, so each gives the same result in every run."""

import functools
from collections.abc import Callable, Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.function import DISTINCT, IN_PLACE, PART, Opaque, View
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.code import UNSIGNED_LESS
from stepwell.targets.gpu.code import ThreadCode, ThreadSchedule
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.expansions.expansion import (
    UNEQUAL,
    Expansion,
    compare,
    first_where,
)

SHORT_RUN = 15  # updates of one position, whose end is found in four steps


def scatter_schedule(node: Opaque, gpu: Gpu) -> ThreadSchedule:
    """The best kernel that a scatter allows. Only one that is in place can have a thread for each update."""
    if IN_PLACE in node.attributes and DISTINCT in node.attributes:
        return _Distinct(node, gpu)
    return _Sorted(node, gpu) if IN_PLACE in node.attributes and len(node.operands) > 3 else _Plain(node, gpu)


class _Scatter(Expansion):
    """A thread takes a vector of lanes if they share their positions, and otherwise one lane."""

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node, gpu)
        _, self.where, self.updates, *_ = node.operands
        _, self.count, lanes = self.where.shape
        self.width = gpu.width(self.inner, self.result.type) if lanes == 1 else 1
        self.vectors = self.inner // self.width if lanes == 1 else lanes  # of a row that has updates
        self.replaces = not node.attributes["combiner"].value

    def entry(self, code: ThreadCode, view: View, outer: Size, step: Size, lane: Size) -> Value:
        """Read a position, or an element of their order, as an i64."""
        index = [0 if size == 1 else at for at, size in zip((outer, step, lane), view.shape)]
        value = code.read(view.tensor, poly.linearize(index, view.shape))
        return value if view.tensor.type == "i64" else build.value("arith.extsi", [value], "i64")

    def row_of(self, code: ThreadCode, view: View, outer: Size, step: Size, lane: Size) -> Value:
        """Read this thread's lanes of a row of updates, or of their totals."""
        return code.read(view.tensor, poly.linearize((outer, step, lane), view.shape), self.width)

    def if_in_range(self, code: ThreadCode, position: Value, then: Callable[[Size], None]) -> None:
        """Skip a position that is out of range. It is compared in 64 bits, which an index may not have."""
        code.when(compare(UNSIGNED_LESS, position, code.word(self.length)), lambda: then(code.as_index(position)))

    def apply(self, code: ThreadCode, outer: Size, step: Size, lane: Size, row: Size) -> None:
        """Apply one update to a row of the result."""
        place, value = self.offset(outer, row, lane), self.row_of(code, self.updates, outer, step, lane)
        if not self.replaces:
            value = self.combined(code, code.read(self.result, place, self.width), value)
        code.write(self.result, place, value, self.width)


class _Plain(_Scatter):
    """A thread owns its lanes of some rows: it copies them if need be, and then applies their updates in order.

    Every owner reads all the positions, so this suits few updates, or so many lines that each has one owner.
    """

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node, gpu)
        vectors = self.inner // self.width
        idle = 1 if IN_PLACE in node.attributes else gpu.threads // max(1, poly.estimate(self.outer * vectors))
        # A line has no more owners than rows, so the threads are no more than the elements, which an index can count.
        self._owners = poly.maximum(poly.minimum(self.length, idle), 1) if idle > 1 else 1
        self._shape = (self.outer, self._owners, vectors)
        self.blocks = poly.ceil_div(poly.product(self._shape), self.threads)

    def emit(self, code: ThreadCode) -> None:
        def own(outer: Size, owner: Size, vector: Size) -> None:
            lane = vector * self.width

            def copy(turn: Size) -> None:
                place = self.offset(outer, turn * self._owners + owner, lane)
                code.write(self.result, place, code.read(self.source, place, self.width), self.width)

            def update(step: Size) -> None:
                def if_own(row: Size) -> None:
                    distance = (row + self._owners - owner) % self._owners
                    code.when_less(distance, 1, lambda: self.apply(code, outer, step, lane, row))

                self.if_in_range(code, self.entry(code, self.where, outer, step, lane), if_own)

            if IN_PLACE not in self.node.attributes:
                code.repeat(0, poly.ceil_div(self.length - owner, self._owners), copy)
            code.when_less(vector, self.vectors, lambda: code.repeat(0, self.count, update))

        self.for_each(code, self._shape, own)


class _Distinct(_Scatter):
    """A thread applies one update, which no other meets."""

    @property
    def blocks(self) -> Size:
        return poly.ceil_div(self.outer * self.count * self.vectors, self.threads)

    def emit(self, code: ThreadCode) -> None:
        self.for_each(
            code,
            (self.outer, self.count, self.vectors),
            lambda outer, step, vector: self.take(code, outer, step, vector * self.width),
        )

    def take(self, code: ThreadCode, outer: Size, step: Size, lane: Size) -> None:
        position = self.entry(code, self.where, outer, step, lane)
        self.if_in_range(code, position, lambda row: self.apply(code, outer, step, lane, row))


class _Sorted(_Distinct):
    """A thread takes one update in the order of the positions, in which those of one position form a run.

    The last of a run replaces the row, or else the first combines the whole run with it.
    """

    def take(self, code: ThreadCode, outer: Size, rank: Size, lane: Size) -> None:
        order, *totals = self.node.operands[3:]

        def step_at(other: Size) -> Size:
            return code.as_index(self.entry(code, order, outer, other, lane))

        def differs(other: Size) -> Value:
            return compare(UNEQUAL, self.entry(code, self.where, outer, step_at(other), lane), position)

        def is_outside(other: Size) -> Value:
            """Whether a rank, which may be out of range, is not in this run."""
            true = code.constant(1, "i1")
            return code.choose(code.in_bounds(other, self.count), lambda: [differs(other)], lambda: [true])[0]

        def end_within(most: Size) -> list[Value]:
            stop = poly.minimum(rank + 1 + most, self.count)
            return [code.index(first_where(code, rank + 1, stop, poly.interval(most)[1], differs))]

        def combine(row: Size) -> None:
            is_short = is_outside(rank + 1 + SHORT_RUN)
            (end,) = code.choose(is_short, lambda: end_within(SHORT_RUN), lambda: end_within(self.count))
            levels: list[Callable[[Size], Value]] = [
                lambda other: self.row_of(code, self.updates, outer, step_at(other), lane)
            ]
            levels += [functools.partial(self.row_of, code, view, outer, lane=lane) for view in totals]
            place = self.offset(outer, row, lane)
            total = self._with_run(code, code.read(self.result, place, self.width), rank, code.variable(end), levels)
            code.write(self.result, place, total, self.width)

        def replace(row: Size) -> None:
            self.apply(code, outer, step, lane, row)

        step = step_at(rank)
        position = self.entry(code, self.where, outer, step, lane)
        neighbour, write = (rank + 1, replace) if self.replaces else (rank - 1, combine)
        code.when(is_outside(neighbour), lambda: self.if_in_range(code, position, write))

    def _with_run(
        self, code: ThreadCode, total: Value, start: Size, stop: Size, levels: Sequence[Callable[[Size], Value]]
    ) -> Value:
        """Combine a range of the first level's elements with a total. The next level stands in for its whole parts."""

        def one_by_one(total: Value, start: Size, stop: Size) -> Value:
            return code.fold(start, stop, [total], lambda n, old: [self.combined(code, old[0], levels[0](n))])[0]

        if len(levels) == 1:
            return one_by_one(total, start, stop)
        part = self.node.attributes[PART].value
        first = code.name(poly.ceil_div(start, part))
        last = code.name(poly.maximum(stop // part, first))
        total = one_by_one(total, start, poly.minimum(first * part, stop))
        return one_by_one(self._with_run(code, total, first, last, levels[1:]), last * part, stop)
