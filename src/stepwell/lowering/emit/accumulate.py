"""Emit reduction loops that keep their accumulators in registers, and long sums in blocks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Expr, is_float
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.vectors import is_vector
from stepwell.lowering.emit.code import Code, vector_type
from stepwell.lowering.emit.vectorizer import Vectorizer

Step: TypeAlias = Callable[[Sequence[Shape], list[Value]], list[Value]]  # update the accumulators at some positions


@dataclass(frozen=True)
class Blocking:
    """Add at most `terms` numbers in a row, and add those partial sums in `type`."""

    terms: int
    type: str


def is_float_sum(update: Sequence[Expr]) -> bool:
    return idioms.is_sum(update) and is_float(update[0].type)


@dataclass(frozen=True)
class Accumulation:
    """The loops of a reduction, whose body `step` emits."""

    code: Code
    step: Step
    unroll: int  # the most positions in one loop body
    blocking: Blocking | None
    # From the accumulators to the values that `step` takes and the innermost loops carry, and back.
    pack: Callable[[list[Value]], list[Value]] = list
    unpack: Callable[[list[Value]], list[Value]] = list

    def run(self, sizes: Shape, values: list[Value]) -> list[Value]:
        """Emit loops of the given sizes, and return the accumulators that start as `values`."""
        if self.blocking and not poly.at_most(poly.product(sizes), self.blocking.terms):
            return self._blocked(sizes, values, self.blocking)
        return self.unpack(self._loops(sizes, self.pack(values), (), 0))

    def _loops(self, sizes: Shape, values: list[Value], outer: Shape, start: Size) -> list[Value]:
        """Emit the loops inside those at the position `outer`. The first of them counts from `start`."""
        count, code = poly.product(sizes), self.code
        if isinstance(count, int) and count <= self.unroll:
            positions = itertools.product(*(range(poly.estimate(size)) for size in sizes))
            return self.step([(*outer, start + first, *rest) for first, *rest in positions], values)
        if len(sizes) > 1:
            return code.fold(
                0, sizes[0], values, lambda i, carried: self._loops(sizes[1:], carried, (*outer, start + i), 0)
            )
        factor = _steps_in_loop(self.unroll)

        def run(first: Size, length: int, carried: list[Value]) -> list[Value]:
            return self.step([(*outer, start + first + number) for number in range(length)], carried)

        whole = count // factor
        values = code.fold(0, whole, values, lambda i, carried: run(i * factor, factor, carried))
        return code.fold(0, count % factor, values, lambda i, carried: run(whole * factor + i, 1, carried))

    def _blocked(self, sizes: Shape, values: list[Value], blocking: Blocking) -> list[Value]:
        cut = next(n for n in range(len(sizes)) if poly.at_most(poly.product(sizes[n + 1 :]), blocking.terms))
        chunk = blocking.terms // max(1, int(poly.interval(poly.product(sizes[cut + 1 :]))[1]))
        widths = [value.type.shape[0] if is_vector(value) else 1 for value in values]
        narrow = str(values[0].type.element_type if is_vector(values[0]) else values[0].type)
        zeros = [Vectorizer(self.code).spread(self.code.constant(0, narrow), width, narrow) for width in widths]

        def cast(name: str, parts: Sequence[Value], element: str) -> list[Value]:
            return (
                list(parts)
                if narrow == blocking.type
                else [build.value(name, [v], vector_type(w, element)) for v, w in zip(parts, widths)]
            )

        def level(outer: Shape, totals: list[Value]) -> list[Value]:
            if len(outer) < cut:
                return self.code.fold(0, sizes[len(outer)], totals, lambda i, carried: level((*outer, i), carried))

            def block(number: Size, carried: list[Value]) -> list[Value]:
                even = chunk == 1 or sizes[cut] % chunk == 0
                length = (
                    chunk if even else self.code.name(poly.maximum(poly.minimum(sizes[cut] - number * chunk, chunk), 0))
                )
                sums = self._loops((length, *sizes[cut + 1 :]), self.pack(zeros), outer, number * chunk)
                partial = cast("arith.extf", self.unpack(sums), blocking.type)
                return [build.value("arith.addf", pair, pair[0].type) for pair in zip(carried, partial)]

            return self.code.fold(0, poly.ceil_div(sizes[cut], chunk), totals, block)

        return cast("arith.truncf", level((), cast("arith.extf", values, blocking.type)), narrow)


def _steps_in_loop(unroll: int) -> int:
    """How many steps a loop takes at a time if it is too long to unroll whole. Half leaves room for a remainder."""
    return max(1, unroll // 2)


def steps_per_body(sizes: Shape, unroll: int) -> int:
    """How many steps an `Accumulation` puts in the body of its innermost loop."""
    counts = (poly.product(sizes[number:]) for number in range(len(sizes)))
    return next((count for count in counts if isinstance(count, int) and count <= unroll), _steps_in_loop(unroll))


# 64 terms lose at most 6 bits, and the f64 total none that matter.
PLAIN_SUM = Blocking(64, "f64")


def blocking_for(update: Sequence[Expr], is_contraction: bool) -> Blocking | None:
    """The blocks that keep a long sum of floats accurate, or None for any other reduction."""
    if not is_float_sum(update):
        return None
    # A contraction's tile fills the registers, so its blocks are long, and their total is no wider.
    return Blocking(8192, update[0].type) if is_contraction else PLAIN_SUM
