"""Multiply by a narrow weight's codes as integers, a block of the depth at a time.

sums[m, b, n] = sum over k of steps[m, b, k] * codes[b, k, n]
y[m, n] = sum over b of sums[m, b, n] * input_scale[m, b] * weight_scale[b, n]

The other operand is quantized in each call with a scale for each block, so an outlier coarsens only its own block. The
two sums become one kernel, whose reduction has two levels.
"""

from dataclasses import dataclass, replace

from stepwell.graph.narrow.matrices import Matrices
from stepwell.graph.narrow.steps import ROUNDER, ROUNDER_BITS, float_from, magnitude_bits, nearest_step
from stepwell.graph.narrow.storage import Place, Storage
from stepwell.graph.shared_nodes import SharedNodes, element_of
from stepwell.ir.analysis.dots import Operands, dot, resized, signless
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Load, Tensor, apply, as_float
from stepwell.ir.loops.function import Generic

MOST_BLOCK = 128  # the sum of so many products of bytes stays below 2²², as `ROUNDER` needs
_ADDITIONS = {"arith.addf": 1, "arith.addi": 1, "arith.subf": -1, "arith.subi": -1}
_CONVERSIONS = ("arith.sitofp", "arith.extsi", "arith.extf", "arith.truncf")


@dataclass(frozen=True)
class Line:
    """A function of a code that is `(code - zero) * scale + offset`, in f32."""

    zero: float = 0
    scale: Expr | None = None
    offset: Expr | None = None


def line_of(value: Expr, code: Expr) -> Line | None:
    """A weight's formula as a straight line in its code, apart from rounding, or None if it is none."""
    if value is code:
        return Line()
    if not isinstance(value, Apply):
        return None
    sides = [code in expr.walk([arg]) for arg in value.args]
    line = line_of(value.args[sides.index(True)], code) if sum(sides) == 1 else None
    if line is None or value.name in _CONVERSIONS:
        return line
    other = value.args[-1] if sides[0] else value.args[0]  # the operand that does not hold the code
    if value.name == "arith.mulf":
        factor = as_float(other)
        return Line(line.zero, line.scale * factor if line.scale else factor, line.offset and line.offset * factor)
    # A narrower sum of integers might wrap.
    if value.name not in _ADDITIONS or value.type in ("i8", "i16") or (_ADDITIONS[value.name] < 0 and sides[1]):
        return None
    term, sign = other, _ADDITIONS[value.name]
    if isinstance(term, Const) and not line.scale:
        return replace(line, zero=line.zero - sign * term.value)
    term = as_float(term) * sign
    return replace(line, offset=line.offset + term if line.offset else term)


class BlockProduct:
    """Rewrites one product. The loop along its depth becomes the one over the blocks."""

    def __init__(self, node: Generic, left: Load, matrices: Matrices, storage: Storage, nodes: SharedNodes) -> None:
        self._node, self._left, self._matrices, self._storage, self._nodes = node, left, matrices, storage, nodes
        self._depth = matrices.depth_loop
        self._sizes = tuple(storage.blocks if n == self._depth.number else size for n, size in enumerate(node.sizes))
        self._left_loops = sorted(left.loops)

    def rewritten(self, types: Operands) -> Generic:
        """Add the operations that come first, and return the sum over the blocks."""
        node, storage, matrices = self._node, self._storage, self._matrices
        word, field = poly.counters(2, len(node.sizes))
        *batch, block, column = matrices.index
        place = Place(tuple(batch), block, field if storage.fields > 1 else 0, word, 0, column, matrices.load.args)
        code = element_of(Tensor(storage.coded.code.type, ()))
        line = line_of(storage.formula(replace(place, field=0, word=0), code), code)
        assert line is not None

        steps, scales = self._quantized(types.lhs)
        at = [loop.poly for loop in self._left_loops]
        totals = self._nodes.reduce(scales.shape, steps.shape[-1:], "addi", resized(element_of(steps), "i32", True))
        total, scale = as_float(element_of(totals)), element_of(scales)
        # A sum of bytes starts from the bits of `ROUNDER`, and so is a float with no conversion.
        start = ROUNDER if types.lhs == "i8" else 0
        shifts = self._nodes.map(scales.shape, (total * (storage.origin - line.zero) - start) * scale)
        real_totals = line.offset and self._nodes.map(scales.shape, total * scale)
        words = self._nodes.words(steps)
        left = element_of(words, [*at, place.field * storage.words + word])
        sums = self._sums(dot(types, left, storage.word(place)), ROUNDER_BITS if start else 0)
        real = float_from(sums) if start else as_float(sums)
        term = apply("math.fma", real, element_of(scales, at), element_of(shifts, at))
        term = term * line.scale if line.scale else term
        if line.offset and real_totals:
            term = apply("math.fma", element_of(real_totals, at), line.offset, term)
        return replace(node, sizes=self._sizes, body=(Accumulator(0, "f32") + term,))

    def _quantized(self, type: str) -> tuple[Tensor, Tensor]:
        """The left operand as whole steps, with each block as its last dimension, and the blocks' scales."""
        size, depth = self._storage.layout.block, self._matrices.sizes[-2]
        shape = [self._sizes[loop.number] for loop in self._left_loops]
        binding = dict(zip(self._left_loops, poly.counters(len(shape))))
        position = binding[self._depth] * size + poly.loop(len(shape)).poly
        binding[self._depth] = position if depth % size == 0 else poly.minimum(position, depth - 1)
        value = as_float(expr.substitute([self._left], binding)[0])
        if depth % size:
            value = element_of(self._nodes.map([*shape, size], expr.select(expr.before(position, depth), value, 0)))
        most = 2 ** (expr.bit_width(type) - 1) - 1
        largest = float_from(element_of(self._nodes.reduce(shape, [size], "maxsi", magnitude_bits(value))))
        steps = self._nodes.map([*shape, size], nearest_step(value, most / largest, signless(type)))
        return steps, self._nodes.map(shape, largest * (1 / most))

    def _sums(self, term: Expr, start: int) -> Load:
        """Add the sum within each block, whose result has the columns last, and return its load."""
        node, storage = self._node, self._storage
        order = [*range(node.parallel - 1), *range(node.parallel, len(node.sizes)), node.parallel - 1]
        (term,) = expr.substitute([term], dict(zip(map(poly.loop, order), poly.counters(len(order)))))
        result = Tensor("i32", tuple(self._sizes[number] for number in order))
        sizes = (*result.shape, storage.words, *[storage.fields] * (storage.fields > 1))
        update, init = Accumulator(0, "i32") + term, expr.const(start, "i32")
        self._nodes.nodes.append(Generic(sizes, len(order), (result,), (update,), (init,), node.location))
        return element_of(result, [poly.loop(number).poly for number in order])
