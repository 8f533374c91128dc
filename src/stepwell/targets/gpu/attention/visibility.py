"""Find the steps of keys that a mask does not hide from a block's queries, before any key is read.

The keys are cut into at most 32 spans of whole steps, and a word has a bit for each span that some query can see.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, apply, compare, select
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.lowering.emit.accumulate import Accumulation
from stepwell.lowering.emit.vectorizer import placeholder
from stepwell.targets.gpu.attention.loops import AttentionLoops, evaluate
from stepwell.targets.gpu.attention.positions import throughout
from stepwell.targets.gpu.code import ThreadCode

SPANS = 32
UNROLLED_QUERIES = 8  # whose masks a thread loads together
_BITS = placeholder("i32")


def _word(size: Size) -> Expr:
    return apply("arith.index_cast", Index(size), type="i32")


def _either(a: Value, b: Value) -> Value:
    return build.value("arith.ori", [a, b], "i32")


@dataclass(frozen=True)
class Steps:
    """Some of the steps that go through the keys: those of the spans in `bits`, or without it all."""

    code: ThreadCode
    whole: Size  # how many there are in all
    bits: Value | None = None

    @property
    def span(self) -> Size:
        return poly.maximum(poly.ceil_div(self.whole, SPANS), 1)

    @property
    def _last_span(self) -> Size:
        return poly.maximum(poly.ceil_div(self.whole, self.span) - 1, 0)

    def _size(self, value: Expr, most: Size) -> Size:
        assert self.bits is not None
        index = evaluate(self.code, apply("arith.index_cast", value, type="index"), {}, {_BITS: self.bits})
        return self.code.variable(index, 0, poly.interval(most)[1])

    def count(self) -> Size:
        if self.bits is None:
            return self.whole
        has_last = apply("arith.shrui", _BITS, _word(self._last_span)) & 1
        overhang = _word((self._last_span + 1) * self.span - self.whole)
        return self._size(apply("math.ctpop", _BITS) * _word(self.span) - has_last * overhang, self.whole)

    def first_from(self, step: Size) -> Size:
        """The first of these steps that is not before a given one. If there is none, it is the last of all."""
        last = poly.maximum(self.whole - 1, 0)
        step = self.code.name(poly.minimum(step, last))
        if self.bits is None:
            return step
        span = _word(self.code.name(step // self.span))
        gap = apply("math.cttz", apply("arith.shrui", _BITS, span))
        found = select(compare("eq", gap, 0), _word(step), (span + gap) * _word(self.span))
        return self._size(apply("arith.minsi", found, _word(last)), last)

    def others_if(self, condition: Value) -> Value:
        """The bits of the spans that these are not in, if a condition holds for any thread of the block, or else 0."""
        assert self.bits is not None
        every, holds = apply("arith.shrui", _BITS.like(-1), _word(SPANS - 1 - self._last_span)), placeholder("i1")
        others = select(holds & expr.before(0, self.whole), ~_BITS & every, 0)
        own = evaluate(self.code, others, {}, {_BITS: self.bits, holds: condition})
        return self.code.combine_across(own, _either, self.code.threads)


def visible_steps(
    every: Steps, loops: AttentionLoops, hidden: Expr, head: dict[Atom, Size], queries: tuple[Size, Size], step: int
) -> Steps:
    """The steps, of `step` keys each, in which `hidden` fails for some query in an inclusive range."""
    code, (query,), keys, (first, last) = every.code, loops.queries.loops, loops.keys.count, queries
    for_all = throughout(hidden, query, first, last)

    def is_hidden(key: Size) -> Value:
        if for_all is not None:
            return evaluate(code, for_all, head | {loops.key: key})

        def test(positions: Sequence[Shape], so_far: list[Value]) -> list[Value]:
            for (row,) in positions:
                here = evaluate(code, hidden, head | {loops.key: key, query: first + row})
                so_far = [build.value("arith.andi", [*so_far, here], "i1")]
            return so_far

        count = code.name(last - first + 1)
        return Accumulation(code, test, 2 * UNROLLED_QUERIES, None).run((count,), [code.constant(1, "i1")])[0]

    def mark(turn: Size, bits: list[Value]) -> list[Value]:
        key, flag = code.name(poly.minimum(turn * code.threads + code.thread, keys - 1)), placeholder("i1")
        bit = apply("arith.shli", _BITS.like(1), _word(key // (every.span * step)))
        return [evaluate(code, select(flag, _BITS, _BITS | bit), {}, {_BITS: bits[0], flag: is_hidden(key)})]

    (bits,) = code.fold(0, poly.ceil_div(keys, code.threads), [code.constant(0, "i32")], mark)
    return replace(every, bits=code.combine_across(bits, _either, code.threads))
