"""A sum of products, seen as a batch of matrix products and, if one operand slides, as a convolution."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from stepwell.ir.analysis import idioms
from stepwell.ir.analysis.dots import ProductShape
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Apply, Load, is_float
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Shape, Size


@dataclass(frozen=True)
class Slide:
    """A dimension of the left operand that is indexed by `position * stride + tap * dilation + start`."""

    dim: int
    position: int  # a parallel loop
    tap: int  # a reduction loop
    stride: int
    dilation: int
    start: Size


@dataclass(frozen=True)
class Contraction:
    """A reduction that sums the products of two loads.

    `batch`, `rows`, `columns` and `depth` list the numbers of its loops, by their roles in a matrix product.
    """

    sizes: Shape
    parallel: int
    left: Load
    right: Load
    types: tuple[str, str]  # of the operands, with "u8" and the like for those that are widened as unsigned
    type: str  # of the sum
    may_slide: bool = True  # otherwise it is a matrix product, whose left operand has each window written out

    @staticmethod
    def of(nest: Nest) -> Contraction | None:
        """A nest as a contraction, or None if it sums anything but products of two loads.

        The left operand is one that slides, or else one that lacks the last parallel loop.
        """
        operands, term = idioms.factors(nest.update), idioms.reduced_term(nest.update)
        if not operands or not term or not all(map(idioms.plain_factor, term.args)):
            return None
        left, right = (
            f"u{load.type[1:]}" if isinstance(arg, Apply) and arg.name == "arith.extui" else load.type
            for arg, load in zip(term.args, operands)
        )
        contraction = Contraction(nest.sizes, nest.parallel, operands[0], operands[1], (left, right), term.type)
        last = poly.loop(max(nest.parallel - 1, 0))
        return max(contraction, contraction.swapped(), key=lambda form: (len(form.slides), last not in form.left.loops))

    def swapped(self) -> Contraction:
        return replace(self, left=self.right, right=self.left, types=(self.types[1], self.types[0]))

    def _parallel(self, left: bool | None, right: bool) -> list[int]:
        loops = map(poly.loop, range(self.parallel))
        return [
            loop.number
            for loop in loops
            if (loop in self.right.loops) == right and left in (None, loop in self.left.loops)
        ]

    @property
    def batch(self) -> list[int]:
        return self._parallel(True, True)

    @property
    def rows(self) -> list[int]:
        return self._parallel(None, False)

    @property
    def columns(self) -> list[int]:
        return self._parallel(False, True)

    @property
    def depth(self) -> list[int]:
        return list(range(self.parallel, len(self.sizes)))

    def count(self, loops: list[int]) -> Size:
        return poly.product(self.sizes[number] for number in loops)

    @property
    def extents(self) -> tuple[Size, Size, Size]:
        """The sizes M, N and K of each matrix product: its rows, its columns and its depth."""
        return self.count(self.rows), self.count(self.columns), self.count(self.depth)

    def shape_in_words(self, group: int) -> ProductShape:
        """The shape that the product would have with `group` channels in each word, once it is laid out."""
        rows, taps = poly.estimate(self.extents[0]), [slide.tap for slide in self.slides]
        channels = max((self.sizes[n] for n in self.depth if n not in taps), key=poly.estimate, default=1)
        words = poly.estimate(poly.ceil_div(channels, group))
        depth, run = words * poly.estimate(self.extents[2]) // max(1, poly.estimate(channels)), words
        if not self.slides:
            return ProductShape(rows, rows, depth, run * isinstance(channels, int))
        across = self.slides[-1]
        run *= poly.estimate(self.sizes[across.tap]) if across.dilation == 1 else 1
        return ProductShape(rows, poly.estimate(self.sizes[across.position]), depth, run * isinstance(channels, int))

    @cached_property
    def slides(self) -> tuple[Slide, ...]:
        """The last two dimensions along which a window of fixed size moves.

        Groups of convolutions have none, nor have floats that are padded with anything but 0.
        """
        pads_floats = self.left.padding and is_float(self.type) and self.left.padding.fill is not self.left.like(0)
        if not self.may_slide or self.batch or self.left.args or pads_floats:
            return ()
        slides = []
        for dim, index in enumerate(self.left.index):
            loops = sorted(poly.loops_in(index))
            others = [poly.loops_in(other) for number, other in enumerate(self.left.index) if number != dim]
            if [loop.number < self.parallel for loop in loops] != [True, False] or set(loops) & set().union(*others):
                continue
            stride, dilation = (poly.coefficient(index, loop) for loop in loops)
            is_regular = isinstance(stride, int) and isinstance(dilation, int) and min(stride, dilation) > 0
            if is_regular and isinstance(self.sizes[loops[1].number], int):
                steps = poly.estimate(stride or 0), poly.estimate(dilation or 0)
                slides.append(Slide(dim, loops[0].number, loops[1].number, *steps, poly.split_constant(index)[0]))
        return tuple(slides[-2:])
