"""Scan, scatter and sort for many threads and no scratch. Operands are viewed as `[outer, length, inner]`."""

from stepwell.errors import UnsupportedError
from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply
from stepwell.ir.loops.function import IN_PLACE, SCAN, SCATTER, SORT, Opaque
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit import math_functions
from stepwell.lowering.emit.vectorizer import ANYWHERE, Vectorizer, placeholder
from stepwell.targets.gpu.code import ThreadCode, ThreadSchedule
from stepwell.targets.gpu.description import Gpu, power_of_two_below
from stepwell.targets.gpu.points import LEAST_SHARE, THREADS


class _Expansion:
    threads = THREADS

    def __init__(self, node: Opaque) -> None:
        self.node, self.source, self.result = node, node.operands[0].tensor, node.results[0]
        self.outer, self.length, self.inner = node.operands[0].shape

    def describe(self) -> dict[str, int]:
        return {}

    def offset(self, outer: Size, position: Size, lane: Size) -> Size:
        return (outer * self.length + position) * self.inner + lane

    def combined(self, code: ThreadCode, old: Value, new: Value) -> Value:
        a, b = placeholder(self.result.type), placeholder(self.result.type)
        (value,) = math_functions.expand([expr.apply(self.node.attributes["combiner"].value, a, b)])
        return Vectorizer(code, {a: old, b: new}).vector(value, ANYWHERE)


class _Scan(_Expansion):
    """The schedule of a scan.

    Each of a line's threads totals its own stretch, and then scans it from the total of the stretches before.
    """

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node)
        self._lines, any_value = self.outer * self.inner, placeholder(self.result.type)
        combiner = expr.apply(node.attributes["combiner"].value, any_value, any_value)
        self._neutral = idioms.identity(combiner) if isinstance(combiner, Apply) else None
        if self._neutral is None:
            raise UnsupportedError(f"a scan by `{node.attributes['combiner'].value}` has no schedule for a GPU")
        length = poly.estimate(self.length) if isinstance(self.length, int) else THREADS * LEAST_SHARE
        idle = gpu.threads // max(1, poly.estimate(self._lines))
        self._group = power_of_two_below(min(idle, length // LEAST_SHARE, THREADS))
        self.blocks = poly.ceil_div(self._lines, THREADS // self._group)

    def emit(self, code: ThreadCode) -> None:
        line = code.block * (THREADS // self._group) + code.thread // self._group
        outer, lane = map(code.name, poly.divide(code.name(poly.minimum(line, self._lines - 1)), self.inner))
        member, share = code.name(code.thread % self._group), poly.ceil_div(self.length, self._group)
        start, stop = (code.name(poly.minimum((member + n) * share, self.length)) for n in (0, 1))
        assert self._neutral is not None
        before = [Vectorizer(code).vector(self._neutral, ANYWHERE)]

        def add(position: Size, totals: list[Value]) -> list[Value]:
            return [self.combined(code, totals[0], code.read(self.source, self.offset(outer, position, lane)))]

        def add_and_write(position: Size, totals: list[Value]) -> list[Value]:
            totals = add(position, totals)
            code.write(self.result, self.offset(outer, position, lane), totals[0])
            return totals

        if self._group > 1:
            board = code.share(self.result.type, THREADS)
            code.write(board, code.thread, *code.fold(start, stop, before, add))
            code.barrier()
            first = code.name(code.thread - member)
            before = code.fold(
                0, member, before, lambda n, totals: [self.combined(code, totals[0], code.read(board, first + n))]
            )
        code.fold(start, stop, before, add_and_write)


class _Scatter(_Expansion):
    """The schedule of a scatter, which needs no atomics.

    A thread owns one lane of a range of the result's rows, and applies their updates in order.
    """

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        super().__init__(node)
        idle = gpu.threads // max(1, poly.estimate(self.outer * self.inner))
        self._parts = max(1, min(idle, self.length if isinstance(self.length, int) else idle))
        self._owners = (self.outer, self._parts, self.inner)
        self.blocks = poly.ceil_div(poly.product(self._owners), THREADS)

    def emit(self, code: ThreadCode) -> None:
        number = code.name(code.block * THREADS + code.thread)
        code.when_less(number, poly.product(self._owners), lambda: self._own(code, number))

    def _own(self, code: ThreadCode, number: Size) -> None:
        _, where, updates = self.node.operands
        outer, part, lane = map(code.name, poly.delinearize(number, self._owners))
        share = poly.ceil_div(self.length, self._parts)
        start, stop = (code.name(poly.minimum((part + n) * share, self.length)) for n in (0, 1))

        def copy(row: Size) -> None:
            place = self.offset(outer, row, lane)
            code.write(self.result, place, code.read(self.source, place))

        def update(step: Size) -> None:
            index = [0 if size == 1 else at for at, size in zip((outer, step, lane), where.shape)]
            target_row = code.read(where.tensor, poly.linearize(index, where.shape))
            # Compared in 64 bits, which an index may not have.
            row = build.value("arith.subi", [target_row, code.word(start)], "i64")
            is_ours = build.value("arith.cmpi", [row, code.word(stop - start)], "i1", predicate=6)  # unsigned, less

            def write() -> None:
                place = self.offset(outer, code.as_index(target_row), lane)
                value = code.read(updates.tensor, poly.linearize((outer, step, lane), updates.shape))
                if self.node.attributes["combiner"].value:
                    value = self.combined(code, code.read(self.result, place), value)
                code.write(self.result, place, value)

            code.when(is_ours, write)

        if IN_PLACE not in self.node.attributes:
            code.repeat(start, stop, copy)
        code.repeat(0, where.shape[1], update)


class _Sort(_Expansion):
    """The schedule of a sort, in which a thread counts the keys that go before its own.

    That is quadratic in the length, but wholly parallel.
    """

    @property
    def blocks(self) -> Size:
        return poly.ceil_div(self.source.count, THREADS)

    def emit(self, code: ThreadCode) -> None:
        number = code.name(code.block * THREADS + code.thread)

        def place() -> None:
            outer, position, lane = map(code.name, poly.delinearize(number, (self.outer, self.length, self.inner)))
            own = code.read(self.source, number)

            def count(start: Size, stop: Size, rank: list[Value], predicate: int) -> list[Value]:
                def step(other: Size, rank: list[Value]) -> list[Value]:
                    key = code.read(self.source, self.offset(outer, other, lane))
                    is_before = build.value("arith.cmpi", [key, own], "i1", predicate=predicate)
                    more = build.value("arith.select", [is_before, code.index(1), code.index(0)], "index")
                    return [build.value("arith.addi", [rank[0], more], "index")]

                return code.fold(start, stop, rank, step)

            at_most, less = 3, 2  # signed
            (rank,) = count(position + 1, self.length, count(0, position, [code.index(0)], at_most), less)
            code.write(self.result, self.offset(outer, code.variable(rank), lane), code.word(position))

        code.when_less(number, self.source.count, place)


def expansion_of(node: Opaque, gpu: Gpu) -> ThreadSchedule:
    if node.name == SORT:
        return _Sort(node)
    if node.name not in (SCAN, SCATTER):
        raise UnsupportedError(f"`{node.name}` is not an operation that a kernel can hold")
    return _Scan(node, gpu) if node.name == SCAN else _Scatter(node, gpu)
