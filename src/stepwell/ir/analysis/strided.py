"""Where the elements of a view lie in the tensor behind it."""

from __future__ import annotations

from dataclasses import dataclass

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, Load
from stepwell.ir.loops.function import elementwise
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.loops.reindex import redirect


@dataclass(frozen=True)
class Strided:
    """A view as an offset, a shape and strides, all in elements.

    It has as few dimensions as it can, so two are equal if they list the same elements in the same order.
    """

    start: Size
    shape: Shape
    strides: Shape

    @staticmethod
    def of(offset: Size, sizes: Shape) -> Strided | None:
        """The offsets that loops of the given sizes visit, or None if they are not evenly spaced."""
        start, moving = poly.split_constant(offset)
        dims: list[tuple[Size, Size]] = []
        for number, size in enumerate(sizes):
            stride = poly.coefficient(offset, poly.loop(number))
            if stride is None or poly.split_constant(stride)[1] != 0:
                return None
            moving -= stride * poly.loop(number).poly
            if dims and dims[-1][1] == stride * size:
                dims[-1] = (dims[-1][0] * size, stride)
            elif size != 1:
                dims.append((size, stride))
        shape, strides = (tuple(dim[part] for dim in dims) for part in (0, 1))
        return Strided(start, shape, strides) if moving == 0 else None

    @staticmethod
    def whole(count: Size) -> Strided:
        return Strided(0, (), ()) if count == 1 else Strided(0, (count,), (1,))

    def through(self, load: Load, sizes: Shape) -> Strided | None:
        """The place of the elements that loops of the given sizes load from this view, or None if they are uneven."""

        def offset(moved: Load) -> Expr:
            return Index(sum((index * stride for index, stride in zip(moved.index, self.strides)), self.start))

        node = redirect(elementwise(sizes, load), load.tensor, self.shape, offset)
        return Strided.of(node.body[0].indices[0], node.sizes) if node else None

    @property
    def row_multiples(self) -> Shape:
        """The sizes that a width must divide, for the view to consist of whole rows of that width."""
        return (self.start, self.shape[-1], *self.strides[:-1]) if self.strides[-1:] == (1,) else (1,)

    def in_rows(self, width: Size) -> Strided:
        """The same view, counted in rows of a width that divides all of `row_multiples`."""
        if width == 1:
            return self
        strides = (*(stride // width for stride in self.strides[:-1]), 1)
        return Strided(self.start // width, (*self.shape[:-1], self.shape[-1] // width), strides)

    def offset_of(self, number: Expr) -> Expr:
        """The offset of the view's element `number`, which is an i64 that counts in the view's own order."""
        offset = expr.word(self.start)
        for dim in reversed(range(len(self.shape))):
            index, size = number, expr.word(poly.maximum(self.shape[dim], 1))
            if dim:
                number, index = (expr.apply(name, number, size) for name in ("arith.divui", "arith.remui"))
            offset += index * expr.word(self.strides[dim])
        return offset
