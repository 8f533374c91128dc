"""What the kernels of this folder share."""

import math
from collections.abc import Callable

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Expr
from stepwell.ir.loops.function import Opaque
from stepwell.ir.loops.poly import Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import is_vector
from stepwell.lowering.emit import math_functions
from stepwell.lowering.emit.vectorizer import Lanes, Point, Vectorizer, placeholder
from stepwell.targets.gpu.code import ThreadCode
from stepwell.targets.gpu.description import Gpu
from stepwell.targets.gpu.points import THREADS

INDEX_BITS = 31  # of an open size
UNEQUAL, LESS, AT_MOST, GREATER = 1, 2, 3, 4  # predicates of `arith.cmpi`


class Expansion:
    """The base of the schedules. The first operand is viewed as `[outer, length, inner]`."""

    def __init__(self, node: Opaque, gpu: Gpu) -> None:
        self.node, self.source, self.result = node, node.operands[0].tensor, node.results[0]
        self.outer, self.length, self.inner = node.operands[0].shape
        self.threads = min(THREADS, gpu.most_threads)

    def describe(self) -> dict[str, int]:
        return {}

    def offset(self, outer: Size, position: Size, lane: Size) -> Size:
        return (outer * self.length + position) * self.inner + lane

    def for_each(self, code: ThreadCode, shape: poly.Shape, body: Callable[..., None]) -> None:
        """Give each index of a shape to one thread of the launch."""
        number = code.name(code.block * self.threads + code.thread)
        code.when_less(number, poly.product(shape), lambda: body(*map(code.name, poly.delinearize(number, shape))))

    def combined(self, code: ThreadCode, old: Value, new: Value) -> Value:
        """Apply the operation's `combiner` to two numbers, or to two vectors."""
        a, b = placeholder(self.result.type), placeholder(self.result.type)
        (value,) = math_functions.expand([expr.apply(self.node.attributes["combiner"].value, a, b)])
        width = old.type.shape[0] if is_vector(old) else 1
        return Vectorizer(code, {a: old, b: new}).vector(value, Point({}, Lanes(poly.loop(0), 0, width)))

    @property
    def neutral(self) -> Expr | None:
        """The neutral element of the `combiner`, or None if its operands may not be regrouped."""
        return idioms.identity(Apply(self.node.attributes["combiner"].value, self.result.type, (), ()))


def compare(predicate: int, a: Value, b: Value) -> Value:
    return build.value("arith.cmpi", [a, b], "i1", predicate=predicate)


def select(condition: Value, chosen: Value, other: Value) -> Value:
    return build.value("arith.select", [condition, chosen, other], chosen.type)


def select_index(code: ThreadCode, condition: Value, chosen: Size, other: Size) -> Size:
    """One of two indices that are not negative."""
    return code.variable(select(condition, code.index(chosen), code.index(other)))


def first_where(code: ThreadCode, start: Size, stop: Size, most: float, holds: Callable[[Size], Value]) -> Size:
    """Search by halving for the first index at which a condition holds, which it then does up to `stop`.

    The result is `stop` if there is none. The range is at most `most` long, which fixes the number of steps.
    """

    def step(_: Size, bounds: list[Value]) -> list[Value]:
        low, high = map(code.variable, bounds)

        def halve() -> list[Value]:
            middle = code.name(low + code.variable(code.index(high - low)) // 2)
            is_found = holds(middle)
            return [
                select(is_found, bounds[0], code.index(middle + 1)),
                select(is_found, code.index(middle), bounds[1]),
            ]

        return code.choose(code.less(low, high), halve, lambda: bounds)

    steps = int(most).bit_length() if most < math.inf else INDEX_BITS
    return code.variable(code.fold(0, steps, [code.index(start), code.index(stop)], step)[0])
