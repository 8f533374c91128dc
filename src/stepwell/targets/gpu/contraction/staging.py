"""Copy tiles of an operand to shared memory, one step of the depth at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor
from stepwell.ir.loops.poly import Atom, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.vectorizer import ANYWHERE, Lanes, Point, Vectorizer, all_of
from stepwell.targets.gpu.code import COPY_ASYNC, ThreadCode
from stepwell.targets.gpu.contraction.product import Operand
from stepwell.targets.gpu.description import LINE_BYTES, VECTOR_BYTES


@dataclass(frozen=True)
class Layout:
    """A tile in shared memory, in lines that run the way that the operand does in global memory.

    The same place in neighbouring lines must fall into different banks. So lines are one vector longer than their
    contents; or else they are cut into panels of 128 bytes, in which a vector's place is XORed with its line's.
    """

    extent: int  # rows or columns
    depth: int
    along_depth: bool
    bytes: int  # of an element
    is_swizzled: bool

    @property
    def lines(self) -> int:
        return self.extent if self.along_depth else self.depth

    @property
    def length(self) -> int:
        return self.depth if self.along_depth else self.extent

    @property
    def pitch(self) -> int:
        return LINE_BYTES // self.bytes if self.is_swizzled else self.length + VECTOR_BYTES // self.bytes

    @property
    def count(self) -> int:
        return self.lines * (self.length if self.is_swizzled else self.pitch)

    @property
    def transposed(self) -> "Layout":
        """The same memory, for a product whose depth is this one's rows or columns."""
        return replace(self, extent=self.depth, depth=self.extent, along_depth=not self.along_depth)

    def unswizzled(self, own: Size, depth: Size) -> Size:
        line, position = (own, depth) if self.along_depth else (depth, own)
        panel, position = poly.divide(position, self.pitch) if self.is_swizzled else (0, position)
        return (panel * self.lines + line) * self.pitch + position

    def offset(self, code: ThreadCode, own: Size, depth: Size) -> Size:
        offset, vector = self.unswizzled(own, depth), VECTOR_BYTES // self.bytes
        if not self.is_swizzled:
            return offset
        line, position = (own, depth) if self.along_depth else (depth, own)
        place = position % self.pitch // vector
        moved = build.value("arith.xori", [code.index(place), code.index(line % 8)], "index")
        return offset + (code.variable(moved, 0, 7) - place) * vector


@dataclass(frozen=True)
class Staged:
    """A part of a tile in shared memory."""

    tensor: Tensor
    layout: Layout
    start: Size  # of the tile
    own: Size = 0  # where the part begins
    depth: Size = 0

    def offset(self, own: Size, depth: Size) -> Size:
        return self.start + self.layout.unswizzled(self.own + own, self.depth + depth)


@dataclass(frozen=True)
class _Piece:
    """One vector that a thread copies in each step. Its indices are in terms of the reduction loops alone."""

    destination: Size
    depth: Size  # in vectors, from the start of the step
    counters: dict[Atom, Size]  # of the parallel loops
    within: list[Value]  # conditions without which it is zero
    offset: Size = 0  # of an operand that is merely copied
    bounds: tuple[tuple[Size, Size], ...] = ()  # the indices that may lie in the padding, with their limits


class Stager:
    def __init__(
        self,
        code: ThreadCode,
        operand: Operand,
        layout: Layout,
        tensor: Tensor,
        batch: dict[Atom, Size],
        first: Size,
        pads_with_zeros: bool = False,
    ) -> None:
        """Work out which vectors of an operand's tile this thread copies.

        `first` is the tile's first row or column. Those beyond the last repeat the last, unless `pads_with_zeros`.
        """
        self._code, self._operand, self._layout, self._tensor = code, operand, layout, tensor
        width, own = operand.width, operand.own
        count = layout.lines * layout.length // width
        self._pieces = []
        for turn in range(0, count, code.threads):
            line, vector = poly.divide((turn + code.thread) % count, layout.length // width)
            along, deep = (line, vector) if operand.along_depth else (vector, line)
            number = first // own.width + along
            counters = batch | own.counters(code, code.name(poly.minimum(number, own.count - 1)))
            destination = layout.offset(code, along * own.width, deep * operand.depth.width)
            piece = _Piece(destination, deep, counters, self._below(number, own.count) if pads_with_zeros else [])
            if load := operand.copied:
                bounds = [(self._hoisted(load.index[dim], counters, 1), load.shape[dim]) for dim in load.padded_dims]
                piece = replace(piece, offset=self._hoisted(load.offset, counters, width), bounds=tuple(bounds))
            self._pieces.append(piece)

    def _below(self, number: Size, count: Size) -> list[Value]:
        """The condition that a number is below a count, or none if it always is."""
        return [] if poly.at_most(number + 1, count) else [self._code.less(number, count)]

    def _hoisted(self, index: Size, counters: dict[Atom, Size], multiple: int) -> Size:
        """An equal index whose terms that are the same in every step have been computed here, before the loop."""
        index = poly.substitute(index, counters)
        fixed = poly.from_terms(
            {m: f for m, f in poly.terms(index).items() if not poly.loops_in(poly.from_terms({m: 1}))}
        )
        whole = poly.exact_quotient(fixed, multiple)
        return index if whole is None else index - fixed + self._code.name(whole) * multiple

    def tile(self, buffer: Size) -> Staged:
        return Staged(self._tensor, self._layout, buffer * self._layout.count)

    def begin(self, step: Size, buffer: Size) -> Callable[[], None]:
        """Start to copy a step, and return the function that finishes it.

        That function stores the loads that go through registers, so that other work can overlap them.
        """
        code, operand, load = self._code, self._operand, self._operand.copied
        depths: dict[Size, tuple[dict[Atom, Size], list[Value]]] = {}
        loaded: list[tuple[Size, Value]] = []
        for piece in self._pieces:
            if piece.depth not in depths:
                number = code.name(step * (self._layout.depth // operand.depth.width) + piece.depth)
                depths[piece.depth] = operand.depth.counters(code, number), self._below(number, operand.depth.count)
            counters, within = depths[piece.depth]
            within, destination = [*within, *piece.within], self.tile(buffer).start + piece.destination
            if not load:
                loaded.append((destination, self._compute(piece.counters | counters, within)))
                continue
            bounds = [(poly.substitute(index, counters), size) for index, size in piece.bounds]
            inside = [
                code.in_bounds(i, size) for i, size in bounds if not (poly.at_most(0, i) and poly.at_most(i + 1, size))
            ]
            offset = poly.substitute(piece.offset, counters)
            if not operand.is_async(code.gpu):
                loaded.append((destination, self._load(load, offset, within, inside)))
                continue
            reads, source = code.constant(1, "i1"), code.place(load.tensor, offset)
            if within or inside:
                reads = all_of([*within, *inside])
                source[1] = build.value("arith.select", [reads, source[1], code.index(0)], "index")
            operands = [*code.place(self._tensor, destination), *source, reads]
            build.operation(COPY_ASYNC, operands, bytes=operand.width * operand.bytes)

        def finish() -> None:
            for destination, value in loaded:
                code.write(self._tensor, destination, value, operand.width)

        return finish

    def _compute(self, counters: dict[Atom, Size], within: list[Value]) -> Value:
        """Evaluate one vector of an operand that is a formula. Beyond the depth it is zero."""
        code, operand = self._code, self._operand
        loop = (operand.depth if operand.along_depth else operand.own).loops[-1]
        point = Point(counters, Lanes(loop, counters[loop], operand.width))

        def evaluate(value: Expr) -> list[Value]:
            return [Vectorizer(code).vector(value, point)]

        if not within:
            return evaluate(operand.value)[0]
        return code.choose(all_of(within), lambda: evaluate(operand.value), lambda: evaluate(operand.value.like(0)))[0]

    def _load(self, load: Load, offset: Size, within: list[Value], inside: list[Value]) -> Value:
        """Read one vector of the operand into registers. Beyond the depth it is zero, whatever the padding is."""
        code, width = self._code, self._operand.width
        if not within and not inside:
            return code.read(load.tensor, offset, width)
        point, zero = replace(ANYWHERE, lanes=replace(ANYWHERE.lanes, width=width)), expr.const(0, load.type)
        fill = other = Vectorizer(code).vector(zero, point)
        if load.padding and load.padding.fill is not zero:
            fill = Vectorizer(code).vector(load.padding.fill, point)
            fill = build.value("arith.select", [*within, fill, other], fill.type) if within else fill
        reads = all_of([*within, *inside])
        return code.choose(reads, lambda: [code.read(load.tensor, offset, width)], lambda: [fill])[0]
