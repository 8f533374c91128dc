"""The shared expansions of the operations that linalg cannot express, as loops on tensors.

Each works on operands viewed as `[outer, length, inner]`, along the middle dimension.
"""

from collections.abc import Sequence

from stepwell.errors import UnsupportedError
from stepwell.ir import build, expr, poly
from stepwell.ir.build import Value
from stepwell.ir.expr import Expr, Tensor
from stepwell.ir.function import IN_PLACE, SCAN, SCATTER, SORT, Opaque
from stepwell.ir.nest import Nest, Store
from stepwell.ir.poly import Size
from stepwell.lowering.code import Code
from stepwell.lowering.description import Core
from stepwell.lowering.elementwise import Lines
from stepwell.lowering.kernel import Schedule

MOST_PARTS = 16  # of a scatter's result: each part's thread reads all the positions


class _Expansion:
    scratch: Sequence[Tensor] = ()

    def __init__(self, node: Opaque, core: Core) -> None:
        self.node, self.core = node, core
        self.source, self.result = node.operands[0].tensor, node.results[0]
        self.outer, self.length, self.inner = node.operands[0].shape

    def describe(self) -> dict[str, int]:
        return {}

    def run(self, tensor: Tensor, start: Size) -> Expr:
        """Consecutive elements, one for each iteration of a line."""
        return expr.load(tensor, [tensor.count], [start + poly.loop(0).poly])

    def write_line(self, code: Code, start: Size, count: Size, value: Expr) -> None:
        Lines.of(Nest((count,), 1, (Store(self.result, start + poly.loop(0).poly, value),)), self.core).emit(code)

    def combined(self, old: Expr, new: Expr) -> Expr:
        name = self.node.attributes["combiner"].value
        return expr.apply(name, old, new) if name else new


def _as_index(code: Code, value: Value, low: float = 0) -> Size:
    return code.variable(build.value("arith.index_cast", [value], "index"), low)


class _Scan(_Expansion):
    @property
    def tiles(self) -> Size:
        return self.outer

    def emit(self, code: Code, first: Size, last: Size) -> None:
        def line(outer: Size, position: Size, is_first: bool) -> None:
            start = (outer * self.length + position) * self.inner
            term = self.run(self.source, start)
            self.write_line(
                code,
                start,
                self.inner,
                term if is_first else self.combined(self.run(self.result, start - self.inner), term),
            )

        def scan(outer: Size) -> None:
            code.when_less(0, self.length, lambda: line(outer, 0, True))
            code.repeat(1, self.length, lambda position: line(outer, position, False))

        code.repeat(first, last, scan)


class _Scatter(_Expansion):
    """A tile owns a range of the result's rows: it copies them if need be, and applies their updates in order."""

    def __init__(self, node: Opaque, core: Core) -> None:
        super().__init__(node, core)
        by_rows = node.operands[1].shape[2] == 1 and poly.estimate(self.inner) >= core.lanes("f32")
        work = poly.estimate(self.length * self.inner) // core.least_tile_work
        self._parts = max(1, min(MOST_PARTS // max(1, poly.estimate(self.outer)), work)) if by_rows else 1
        self.tiles = self.outer * self._parts

    def emit(self, code: Code, first: Size, last: Size) -> None:
        _, where, updates = self.node.operands
        share, (_, count, lanes) = poly.ceil_div(self.length, self._parts), where.shape

        def tile(number: Size) -> None:
            outer, part = map(code.name, poly.divide(number, self._parts))
            top = code.name(poly.minimum(part * share, self.length))
            rows = code.name(poly.maximum(poly.minimum(share, self.length - top), 0))
            start = (outer * self.length + top) * self.inner
            if IN_PLACE not in self.node.attributes:
                self.write_line(code, start, rows * self.inner, self.run(self.source, start))

            def update(index: poly.Shape) -> None:
                step, lane = index
                found = code.read(
                    where.tensor, poly.linearize((0 if where.shape[0] == 1 else outer, step, lane), where.shape)
                )
                row = _as_index(code, found, -(2**63)) - top
                target = start + row * self.inner + lane
                value = self.combined(
                    self.run(self.result, target),
                    self.run(updates.tensor, poly.linearize((outer, step, lane), updates.shape)),
                )
                code.when(
                    code.in_bounds(row, rows),
                    lambda: self.write_line(code, target, self.inner if lanes == 1 else 1, value),
                )

            code.each((count, lanes), update)

        code.repeat(first, last, tile)


class _Sort(_Expansion):
    """A bottom-up merge sort of positions, between the two halves of the scratch."""

    def __init__(self, node: Opaque, core: Core) -> None:
        super().__init__(node, core)
        self.tiles = self.outer * self.inner
        self._order, self._keys = (Tensor("i64", (2, self.length)) for _ in range(2))
        self._cursor = Tensor("i64", (1,))
        self.scratch = (self._order, self._keys, self._cursor)

    def emit(self, code: Code, first: Size, last: Size) -> None:
        length = self.length

        def word(size: Size) -> Value:
            return build.value("arith.index_cast", [code.index(size)], "i64")

        def merge_runs(number: Size) -> None:
            width = code.variable(build.value("arith.shli", [code.index(1), code.index(number)], "index"), 1)
            old, new = code.name(number % 2 * length), code.name((number + 1) % 2 * length)

            def merge(pair: Size) -> None:
                low = code.name(pair * 2 * width)
                middle, high = (code.name(poly.minimum(low + reach * width, length)) for reach in (1, 2))

                def step(position: Size) -> None:
                    left = _as_index(code, code.read(self._cursor, 0))
                    right = code.name(middle + position - left)
                    a, b = (code.read(self._keys, old + poly.minimum(side, length - 1)) for side in (left, right))
                    in_order = build.value("arith.cmpi", [a, b], "i1", predicate=3)  # signed, at most
                    may_go = build.value("arith.ori", [in_order, code.less(high - 1, right)], "i1")
                    takes_left = build.value("arith.andi", [code.less(left, middle), may_go], "i1")
                    taken = _as_index(code, build.value("arith.select", [takes_left, word(left), word(right)], "i64"))
                    for tensor in (self._keys, self._order):
                        code.write(tensor, new + position, code.read(tensor, old + taken))
                    code.write(
                        self._cursor, 0, build.value("arith.select", [takes_left, word(left + 1), word(left)], "i64")
                    )

                code.write(self._cursor, 0, word(low))
                code.repeat(low, high, step)

            code.repeat(0, poly.ceil_div(length, 2 * width), merge)

        def sort(tile: Size) -> None:
            outer, lane = map(code.name, poly.divide(tile, self.inner))

            def offset(position: Size) -> Size:
                return (outer * length + position) * self.inner + lane

            def begin(position: Size) -> None:
                code.write(self._keys, position, code.read(self.source, offset(position)))
                code.write(self._order, position, word(position))

            code.repeat(0, length, begin)
            rounds = code.name(
                64 - _as_index(code, build.value("math.ctlz", [word(poly.maximum(length - 1, 0))], "i64"))
            )
            code.repeat(0, rounds, merge_runs)
            done = code.name(poly.maximum(rounds, 0) % 2 * length)
            code.repeat(
                0,
                length,
                lambda position: code.write(self.result, offset(position), code.read(self._order, done + position)),
            )

        code.repeat(first, last, sort)


def expansion_of(node: Opaque, core: Core) -> Schedule:
    if node.name == SCAN:
        return _Scan(node, core)
    if node.name not in (SCATTER, SORT):
        raise UnsupportedError(f"`{node.name}` is not an operation that a kernel can hold")
    return _Scatter(node, core) if node.name == SCATTER else _Sort(node, core)
