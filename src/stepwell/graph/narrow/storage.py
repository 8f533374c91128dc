"""Store a narrow weight's codes and parameters in the order in which a product reads them, and read them back.

The codes lie as `[matrices..., panel, taps..., block, word, column]`. A word has a byte for each term of one step of
the multiplier. With codes of 4 bits, the low halves of a block's bytes hold its first half, and the high halves the
rest, so one shift and one mask unpack a whole word.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from stepwell.graph.narrow.codes import Coded
from stepwell.graph.narrow.matrices import Matrices
from stepwell.graph.shared_nodes import SharedNodes
from stepwell.ir.analysis.dots import resized, shifted_down, word_of
from stepwell.ir.analysis.ranges import integer_range
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Expr, Load, apply
from stepwell.ir.loops.poly import Shape, Size


@dataclass(frozen=True)
class Layout:
    block: int  # elements along the depth
    width: int  # columns in a panel
    outer: int  # how many of the batch's dimensions come before the panels
    group: int = 1  # bytes in a word
    is_signed: bool = False  # whether codes of 8 bits or more have a sign


@dataclass(frozen=True)
class Place:
    """Where a reader is in a weight. Along the depth that is a block, a byte's field, a word, and a byte of that."""

    batch: Shape
    block: Size
    field: Size
    word: Size
    byte: Size
    column: Size
    args: tuple[Expr, ...] = ()  # the indices that are computed from data


class Storage:
    def __init__(self, matrices: Matrices, coded: Coded, layout: Layout, nodes: SharedNodes) -> None:
        """The operations that store the weight are added to `nodes`, as its readers come to need them."""
        self.coded, self.layout, self._matrices, self._nodes = coded, layout, matrices, nodes
        self.fields = fields_per_byte(coded.bits)
        self.blocks = poly.estimate(poly.ceil_div(matrices.sizes[-2], layout.block))
        self.words = layout.block // (self.fields * layout.group)  # in a block

    @cached_property
    def origin(self) -> int:
        """The code that is stored as 0."""
        if expr.is_float(self.coded.code.type):
            return 0
        return integer_range(self.coded.code)[0] + (self._is_signed << (self.coded.bits - 1))

    @property
    def _is_signed(self) -> bool:
        return self.layout.is_signed and self.fields == 1

    def depth_at(self, place: Place) -> Size:
        group = self.layout.group
        return place.block * self.layout.block + (place.field * self.words + place.word) * group + place.byte

    def value(self, place: Place) -> Expr:
        """The weight's element, exactly as its formula gives it."""
        code, bits = self.coded.code, self.coded.bits
        stored: Expr = self._word(place)
        if not expr.is_float(code.type):
            stored = resized(stored, "i32", self._is_signed and self.layout.group == 1)
            if self.layout.group * self.fields > 1:
                stored = shifted_down(stored, 8 * place.byte + bits * place.field) & (2**bits - 1)
            if self._is_signed and self.layout.group > 1:
                stored = (stored ^ 128) - 128
            stored = resized(stored, "i64", is_signed=True) if code.type == "i64" else stored
            stored = resized(stored + self.origin if self.origin else stored, code.type, is_signed=True)
        return self.formula(place, stored)

    def formula(self, place: Place, code: Expr) -> Expr:
        """The weight's formula, with a given value for its code, and with its parameters read from their storage."""
        given = {part: self._parameter(part, place) for part in self.coded.parameters} | {self.coded.code: code}
        binding = poly.bind_loops((*place.batch, self.depth_at(place), place.column))

        def rebuilt(part: Expr) -> Expr:
            if part not in given and isinstance(part, Apply):
                given[part] = apply(part.name, *map(rebuilt, part.args), type=part.type, attributes=part.attributes)
            elif part not in given:
                given[part] = _moved(part, binding, place.args, rebuilt)
            return given[part]

        return rebuilt(self.coded.value)

    def word(self, place: Place) -> Expr:
        """A word whose bytes are the stored codes of one step."""
        if self.fields == 1:
            return self._word(place)
        mask = int.from_bytes(bytes([2**self.coded.bits - 1] * self.layout.group))
        return shifted_down(self._word(place), self.coded.bits * place.field) & mask

    def _word(self, place: Place) -> Load:
        code, bits = self.coded.code, self.coded.bits
        if not expr.is_float(code.type):
            code = resized(resized(code, "i32", is_signed=True) - self.origin, f"i{max(bits, 8)}")

        def packed(batch: Shape, inner: Shape, column: Size) -> Expr:
            spots = [(field, byte) for byte in range(self.layout.group) for field in range(self.fields)]
            depths = [self.depth_at(Place(batch, inner[0], field, inner[1], byte, column)) for field, byte in spots]
            parts = [self._at(code, batch, depth, column) for depth in depths]
            return word_of(parts, bits) if len(parts) > 1 else parts[0]

        used = range(len(place.batch))
        return self._stored(place, used, (self.blocks, self.words), (place.block, place.word), packed)

    def _parameter(self, parameter: Expr, place: Place) -> Expr:
        narrow, widened = _narrowest(parameter)
        matrices = self._matrices
        used = [dim for dim in range(len(place.batch)) if poly.loop(dim) in narrow.loops]
        if matrices.column not in narrow.loops:
            sizes = (*(matrices.sizes[dim] for dim in used), self.blocks * self.layout.block)
            new = poly.counters(len(sizes))
            count = len(sizes) - (matrices.depth not in narrow.loops)
            value = self._at(narrow, _spread(used, new, len(place.batch)), new[-1], 0)
            index = (*(place.batch[dim] for dim in used), self.depth_at(place))[:count]
            return widened(_load(self._nodes.map(sizes[:count], value), index, place.args))
        count = int(matrices.depth in narrow.loops)

        def of_block(batch: Shape, inner: Shape, column: Size) -> Expr:
            return self._at(narrow, batch, inner[0] * self.layout.block if inner else 0, column)

        return widened(self._stored(place, used, (self.blocks,)[:count], (place.block,)[:count], of_block))

    def _at(self, value: Expr, batch: Shape, depth: Size, column: Size) -> Expr:
        """A part of the formula at some position. The last block and the last panel repeat the last element."""
        *_, depth_size, columns = self._matrices.sizes
        depth = depth if depth_size % self.layout.block == 0 else poly.minimum(depth, depth_size - 1)
        column = column if columns % self.layout.width == 0 else poly.minimum(column, columns - 1)
        return expr.substitute([value], poly.bind_loops((*batch, depth, column)))[0]

    def _stored(
        self,
        place: Place,
        used: Sequence[int],
        inner_sizes: Shape,
        inner_index: Shape,
        element: Callable[[Shape, Shape, Size], Expr],
    ) -> Load:
        """Store a tensor in panels, and load from it. It has the batch's dimensions `used`, and some inner ones."""
        sizes, width = self._matrices.sizes, self.layout.width
        outer = sum(dim < self.layout.outer for dim in used)

        def in_order(batch: Sequence[Size], panel: Size, inner: Shape, lane: Size) -> Shape:
            return (*batch[:outer], panel, *batch[outer:], *inner, lane)

        shape = in_order([sizes[dim] for dim in used], poly.ceil_div(sizes[-1], width), inner_sizes, width)
        # With bounds, the quotients in the formula's indices fold away.
        *new, lane = variables = [poly.bounded_variable(0, poly.estimate(size) - 1).poly for size in shape]
        panel = new.pop(outer)
        value = element(_spread(used, new, len(place.batch)), tuple(new[len(used) :]), panel * width + lane)
        counters = {
            atom: loop for old, loop in zip(variables, poly.counters(len(shape))) for atom in poly.variables(old)
        }
        stored = self._nodes.map(shape, expr.substitute([value], counters)[0])
        batch = [place.batch[dim] for dim in used]
        return _load(stored, in_order(batch, place.column // width, inner_index, place.column % width), place.args)


def fields_per_byte(bits: int) -> int:
    return max(1, 8 // bits)


def _spread(used: Sequence[int], values: Sequence[Size], count: int) -> Shape:
    """An index into the whole batch, from one into the dimensions that are used."""
    given = dict(zip(used, values))
    return tuple(given.get(dim, 0) for dim in range(count))


def _load(tensor: expr.Tensor, index: Shape, args: tuple[Expr, ...]) -> Load:
    is_gathered = any(atom.kind == "operand" for position in index for atom in poly.variables(position))
    return Load(tensor, tensor.shape, index, None, args if is_gathered else ())


def _moved(leaf: Expr, binding: poly.Binding, args: tuple[Expr, ...], rebuilt: Callable[[Expr], Expr]) -> Expr:
    """A constant, an index or a load of a formula, in the reader's own loops and with its indices from data."""
    if not isinstance(leaf, Load):
        return expr.substitute([leaf], binding)[0]
    renumbered = {poly.operand(n): poly.operand(len(args) + n).poly for n in range(len(leaf.args))}
    index = tuple(poly.substitute(position, {**binding, **renumbered}) for position in leaf.index)
    return Load(leaf.tensor, leaf.shape, index, leaf.padding, (*args, *map(rebuilt, leaf.args)))


def _narrowest(parameter: Expr) -> tuple[Expr, Callable[[Expr], Expr]]:
    """The narrowest value that a parameter follows from, and the function that gives the parameter from that."""
    if isinstance(parameter, Apply) and parameter.name in ("arith.extf", "arith.sitofp", "arith.uitofp"):
        narrow, widened = _narrowest(parameter.args[0])
        if expr.bit_width(narrow.type) < expr.bit_width(parameter.type):
            return narrow, lambda stored: apply(parameter.name, widened(stored), type=parameter.type)
    if not expr.is_float(parameter.type) and expr.bit_width(parameter.type) > 8:
        low, high = integer_range(parameter)
        if (low >= -128 and high < 128) or (low >= 0 and high < 256):
            return resized(parameter, "i8"), lambda stored: resized(stored, parameter.type, is_signed=low < 0)
    return parameter, lambda stored: stored
