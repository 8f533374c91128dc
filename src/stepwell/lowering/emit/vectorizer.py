"""Evaluate the body of a structured operation on vectors.

Each expression is computed once for each distinct value of the loops that it depends on. In a tile of a matmul that
alone gives the outer product: one operand is loaded once for each row and broadcast, and the other for each column.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.ir.analysis.dots import dot_types
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Index, Load, Tensor
from stepwell.ir.loops.function import DOT
from stepwell.ir.loops.nest import Store
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import extract, is_vector, shuffle
from stepwell.lowering.emit.code import Code, vector_type
from stepwell.lowering.emit.words import dot_by_arithmetic

TRANSPOSED_ROWS = 4  # the 32-bit elements in 128 bits, within which every vector unit shuffles cheaply


@dataclass(frozen=True)
class Lanes:
    """Consecutive iterations of one loop, as the lanes of a vector."""

    loop: Atom
    start: Size
    width: int
    live: Size | None = None  # how many lanes are in range, if not all

    def position(self, lane: int) -> Size:
        return self.start + (lane if self.live is None else poly.minimum(lane, self.live - 1))


@dataclass(frozen=True)
class Point:
    """Where to evaluate: a value for each of the other loops, the lanes, and the accumulators there."""

    counters: dict[Atom, Size]
    lanes: Lanes
    accumulators: tuple[Value, ...] = ()

    def at(self, index: Size, position: Size | None = None) -> Size:
        return poly.substitute(
            index, self.counters | {self.lanes.loop: self.lanes.start if position is None else position}
        )

    def is_contiguous(self, offset: Size) -> bool:
        """Whether an offset provably grows by one from each lane to the next."""
        if (stride := poly.coefficient(offset, self.lanes.loop)) is not None:
            return stride == 1
        first = self.at(offset)
        return all(self.at(offset, self.lanes.start + lane) - first == lane for lane in range(1, self.lanes.width))

    def reads_vector(self, load: Load) -> bool:
        """Whether a load's lanes are neighbours in memory, which are all inside its padding or all outside."""
        loop = self.lanes.loop
        if any(loop in poly.variables(load.index[dim]) for dim in load.padded_dims):
            return False
        return not any(loop in arg.loops for arg in load.args) and self.is_contiguous(load.offset)


ANYWHERE = Point({}, Lanes(poly.loop(0), 0, 1))  # for an expression that depends on no loop


def placeholder(type: str) -> Expr:
    """A new expression, to stand for a value that a `Vectorizer` is given."""
    return expr.load(Tensor(type, ()), (), ())


class Vectorizer:
    """Evaluates expressions at points, and computes only once what they share.

    It remembers its values, so it must not outlive its block, or a write to a tensor that it has read.
    """

    def __init__(self, code: Code, given: Mapping[Expr, Value] = {}) -> None:
        """Emit into `code`. `given` has the values of expressions that are not to be computed, such as placeholders."""
        self._code, self.given = code, dict(given)
        self._known: dict[Any, Value] = {}

    def vector(self, part: Expr, point: Point) -> Value:
        """The value of an expression in each of a point's lanes."""
        return self.spread(self._value(part, point), point.lanes.width, part.type)

    def scalar(self, part: Expr, point: Point) -> Value:
        """The value of an expression that is the same in every lane."""
        assert point.lanes.loop not in part.loops and not part.accumulates
        return self._value(part, point)

    def spread(self, value: Value, width: int, element: str) -> Value:
        if width == 1 or is_vector(value):
            return value
        return self._once((value, width), lambda: build.value("vector.broadcast", [value], vector_type(width, element)))

    def mask(self, lanes: Lanes) -> Value | None:
        live = lanes.live
        if live is None:
            return None
        type = vector_type(lanes.width, "i1")
        return self._once(
            ("mask", live, lanes.width), lambda: build.value("vector.create_mask", [self._code.index(live)], type)
        )

    def store(self, stores: Sequence[Store], points: Sequence[Point]) -> None:
        for point in points:
            for store in stores:
                self._write(store, point, self.vector(store.value, point))

    def _write(self, store: Store, point: Point, value: Value) -> None:
        """Write a vector whole if its lanes are neighbours in memory, and otherwise lane by lane."""
        lanes = point.lanes
        if lanes.width == 1 or point.is_contiguous(store.offset):
            self._code.write(store.tensor, point.at(store.offset), value, lanes.width, self.mask(lanes))
            return
        # Backwards, because lanes that are out of range land on the last one in range, which must then be written last.
        for lane in reversed(range(lanes.width)):
            offset = point.at(store.offset, lanes.position(lane))
            self._code.write(store.tensor, offset, extract(value, lane, store.tensor.type))

    def _once(self, key: Any, compute: Any) -> Value:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]

    def _key(self, part: Expr, point: Point) -> Any:
        where = tuple(point.lanes if loop == point.lanes.loop else point.counters[loop] for loop in part.loops)
        return part, where, point.accumulators if part.accumulates else ()

    def _value(self, part: Expr, point: Point) -> Value:
        """An expression's value: a scalar if it is the same in every lane, and a vector otherwise."""
        if part in self.given:
            return self.given[part]
        if isinstance(part, Const):
            return self._code.constant(part.value, part.type)
        if isinstance(part, Accumulator):
            return point.accumulators[part.number]
        return self._once(self._key(part, point), lambda: self._compute(part, point))

    def _compute(self, part: Expr, point: Point) -> Value:
        width = point.lanes.width
        if isinstance(part, Load):
            return self._load(part, point)
        if isinstance(part, Index):
            return self._index(part.value, point)
        assert isinstance(part, Apply)
        operands = [self._value(arg, point) for arg in part.args]
        width = width if any(map(is_vector, operands)) else 1
        operands = [self.spread(value, width, arg.type) for value, arg in zip(operands, part.args)]
        if part.name == DOT:
            return dot_by_arithmetic(operands[0], operands[1], dot_types(part))
        if len(operands) > 1:
            return build.apply(part, operands, vector_type(width, part.type))
        # By its operand, so that windows which share a load also share its conversion.
        return self._once((part, operands[0]), lambda: build.apply(part, operands, vector_type(width, part.type)))

    def _index(self, index: Size, point: Point) -> Value:
        lanes, type = point.lanes, vector_type(point.lanes.width, "index")
        step = poly.coefficient(index, lanes.loop)
        if step == 0 or lanes.width == 1:
            return self._code.index(point.at(index))
        if step is None:
            positions = [self._code.index(point.at(index, lanes.position(lane))) for lane in range(lanes.width)]
            return build.value("vector.from_elements", positions, type)
        first, stride = (self.spread(self._code.index(point.at(size)), lanes.width, "index") for size in (index, step))
        return build.value(
            "arith.addi", [first, build.value("arith.muli", [build.value("vector.step", [], type), stride], type)], type
        )

    def _load(self, load: Load, point: Point) -> Value:
        lanes, code = point.lanes, self._code
        computed = [self._value(arg, point) for arg in load.args]

        def offset(lane: int, position: Size) -> Size:
            values = [extract(value, lane, "index") if is_vector(value) else value for value in computed]
            binding = {poly.operand(number): code.variable(value) for number, value in enumerate(values)}
            return point.at(poly.substitute(load.offset, binding), position)

        if lanes.width == 1 or lanes.loop not in load.loops:
            return self._guarded(load, point, lanes.start, offset(0, lanes.start), 1)
        if point.reads_vector(load):
            return self._guarded(load, point, lanes.start, offset(0, lanes.start), lanes.width)
        if lanes.live is not None:
            # A dead lane's index came from a masked load, and need not be in range.
            mask, type = self.mask(lanes), vector_type(lanes.width, "index")
            first = [
                self.spread(extract(v, 0, "index"), lanes.width, "index") if is_vector(v) else None for v in computed
            ]
            computed = [
                v if f is None else build.value("arith.select", [mask, v, f], type) for v, f in zip(computed, first)
            ]
        positions = [lanes.position(lane) for lane in range(lanes.width)]
        elements = [
            self._guarded(load, point, position, offset(lane, position), 1) for lane, position in enumerate(positions)
        ]
        return build.value("vector.from_elements", elements, vector_type(lanes.width, load.type))

    def _guarded(self, load: Load, point: Point, position: Size, offset: Size, width: int) -> Value:
        code, mask = self._code, self.mask(point.lanes) if width > 1 else None
        bounds = [(point.at(load.index[dim], position), load.shape[dim]) for dim in load.padded_dims]
        bounds = [
            (index, size) for index, size in bounds if not (poly.at_most(0, index) and poly.at_most(index + 1, size))
        ]
        if not load.padding or not bounds:
            # By address, so that overlapping windows share their loads.
            return self._once((load.tensor, offset, width, mask), lambda: code.read(load.tensor, offset, width, mask))
        fill = self.spread(self._value(load.padding.fill, point), width, load.type)
        if any(poly.at_most(index, -1) or poly.at_most(size, index) for index, size in bounds):
            return fill

        def tested() -> Value:
            inside = all_of([code.in_bounds(index, size) for index, size in bounds])
            return code.choose(inside, lambda: [code.read(load.tensor, offset, width, mask)], lambda: [fill])[0]

        return self._once((load.tensor, offset, width, mask, fill, *bounds), tested)

    def transpose(self, load: Load, points: Sequence[Point]) -> None:
        """Load ahead, for points that are neighbours in memory, a block that is not contiguous along the lanes."""
        lanes, element = points[0].lanes, load.type
        if len(points) != TRANSPOSED_ROWS or lanes.live is not None or lanes.width % TRANSPOSED_ROWS:
            return
        if load.padding or load.args or expr.byte_width(element) != 4:
            return
        rows = []
        for lane in range(4):
            pieces = [
                self._code.read(load.tensor, points[0].at(load.offset, lanes.start + first + lane), 4)
                for first in range(0, lanes.width, 4)
            ]
            rows.append(_concatenate(pieces, element))

        def mix(a: Value, b: Value, pattern: Sequence[int]) -> Value:
            picks = [
                first + pick % 4 + lanes.width * (pick // 4) for first in range(0, lanes.width, 4) for pick in pattern
            ]
            return shuffle(a, b, picks, element)

        halves = [[mix(a, b, pattern) for a, b in (rows[:2], rows[2:])] for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
        columns = [mix(a, b, pattern) for a, b in halves for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
        for point, column in zip(points, columns):
            self.remember(load, point, column)

    def remember(self, load: Load, point: Point, value: Value) -> None:
        """Use a value that was loaded ahead."""
        self._known[self._key(load, point)] = value


def all_of(conditions: Sequence[Value]) -> Value:
    return functools.reduce(lambda a, b: build.value("arith.andi", [a, b], "i1"), conditions)


def _concatenate(pieces: Sequence[Value], element: str) -> Value:
    if len(pieces) == 1:
        return pieces[0]
    a, b = _concatenate(pieces[: len(pieces) // 2], element), _concatenate(pieces[len(pieces) // 2 :], element)
    return shuffle(a, b, range(a.type.shape[0] + b.type.shape[0]), element)
