"""A nest's parallel loops, or its reduction loops, as one flat range of vectors that threads can share."""

from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.ir.loops import poly
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.vectorizer import Lanes, Point

MOST_OPERATIONS = 1500  # for all the lanes of a thread: more is slow to compile, and spills


@dataclass(frozen=True)
class Units:
    """Some loops in row-major order, in steps of `width` along the last."""

    loops: tuple[Atom, ...]
    sizes: Shape
    width: int = 1

    @staticmethod
    def of(nest: Nest, numbers: Sequence[int], width: int = 1) -> "Units":
        return Units(tuple(map(poly.loop, numbers)), tuple(nest.sizes[number] for number in numbers), width)

    @property
    def shape(self) -> Shape:
        return (*self.sizes[:-1], *(poly.ceil_div(size, self.width) for size in self.sizes[-1:]))

    @property
    def count(self) -> Size:
        return poly.product(self.shape)

    def counters(self, code: Code, number: Size) -> dict[Atom, Size]:
        index = [code.name(position) for position in poly.delinearize(number, self.shape)]
        return dict(zip(self.loops, [*index[:-1], *(position * self.width for position in index[-1:])]))

    def point(self, code: Code, number: Size, others: dict[Atom, Size] = {}) -> Point:  # noqa: B006
        counters = self.counters(code, number)
        return Point(others | counters, Lanes(self.loops[-1], counters[self.loops[-1]], self.width))


def most_lanes(nests: Sequence[Nest]) -> int:
    operations = max(len(nest.parts) for nest in nests)
    return next((lanes for lanes in (8, 4, 2) if lanes * operations <= MOST_OPERATIONS), 1)
