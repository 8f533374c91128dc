"""Cover a loop with groups of vectors, and what is left over with shorter or masked ones."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Atom, Size
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.vectorizer import Lanes


@dataclass(frozen=True)
class Sweep:
    """`count` iterations of a loop from `start`, in groups of `vectors` vectors that each have `width` lanes."""

    loop: Atom
    count: Size
    width: int
    vectors: int
    start: Size = 0

    @property
    def span(self) -> int:
        return self.width * self.vectors

    @property
    def groups(self) -> Size:
        """How many groups there are, counting a short last one."""
        return poly.ceil_div(self.count, self.span)

    def group(self, number: Size) -> list[Lanes]:
        return [
            Lanes(self.loop, self.start + number * self.span + v * self.width, self.width) for v in range(self.vectors)
        ]

    @property
    def tail_vectors(self) -> Size:
        return poly.ceil_div(self.count % self.span, self.width)

    def masked(self, number: Size) -> Lanes:
        """The vector `number` of the short last group, with a mask for the lanes that are past the end."""
        live = poly.minimum(self.count % self.span - number * self.width, self.width)
        start = self.start + self.count // self.span * self.span + number * self.width
        return Lanes(self.loop, start, self.width, None if self.width == 1 or live == self.width else live)

    def emit(self, code: Code, body: Callable[[list[Lanes]], None], first: Size = 0, last: Size | None = None) -> None:
        """Run `body` on each group, or on those from `first` up to `last`."""
        full, rest = poly.divide(self.count, self.span)

        def tail() -> None:
            if isinstance(rest, int):
                # Narrower vectors, because a masked store is slow on AMD processors.
                done = self.start + full * self.span
                body([Lanes(self.loop, done + at, min(self.width, rest - at)) for at in range(0, rest, self.width)])
            else:
                code.repeat(0, self.tail_vectors, lambda number: body([self.masked(number)]))

        code.repeat(first, full if last is None else poly.minimum(last, full), lambda number: body(self.group(number)))
        if rest != 0:
            code.when_less(full, full + 1 if last is None else last, tail)
