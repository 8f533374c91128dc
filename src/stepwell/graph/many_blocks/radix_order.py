"""Sort the positions of a scatter in linear work, by one pass for each digit that the result's length has.

A pass sorts each run of digits in shared memory, and counts each digit in each run. A scan of those counts, digit by
digit, then says where each run's equal digits go. Every step is stable, so the passes go from the lowest digit up.
"""

import math
from typing import Any

from stepwell.graph.many_blocks.merge_sorts import RUN, merge_count
from stepwell.graph.many_blocks.split_scans import split_scan
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Tensor, apply, compare, select
from stepwell.ir.loops.function import DISTINCT, IN_PLACE, SCAN, SCATTER, SORT_RUNS, Node, Opaque, View, elementwise
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir import build

MOST_BITS = RUN.bit_length() - 1  # of a digit, so that a run has no more counts than keys
# In launches that merge runs, by the instructions that the emulator counts: a first sort of the runs, and a whole pass.
SORTING_COST, PASS_COST = 4, 7


def _passes(length: int) -> int:
    return math.ceil(length.bit_length() / MOST_BITS)


def radix_pays(count: Size, length: Size) -> bool:
    """Whether some number of positions below a length is sorted with less work by digits than by merging.

    An open number is merged, which takes only the launches that a call needs.
    """
    bound = poly.interval(length)[1]
    if not isinstance(count, int) or bound == math.inf:
        return False
    return PASS_COST * _passes(int(bound)) < SORTING_COST + merge_count(count)


def radix_order(where: View, length: Size, threads: int, location: Any) -> list[Node]:
    """Operations whose last gives the stable order of some i64 positions. Those that are out of range come last."""
    (outer, count, inner), bound = where.shape, int(poly.interval(length)[1])
    steps, passes = _Steps(threads, location), _passes(bound)
    bits, (line, rank) = math.ceil(bound.bit_length() / passes), poly.counters(2)
    order: View | None = None
    for number in range(passes):
        step = _as_index(order.at([line, rank])) if order else rank
        key = apply("arith.minui", where.at([line // inner, step, line % inner]), expr.word(bound))
        digit = apply("arith.shrui", key, key.like(number * bits)) & (2**bits - 1)
        order = steps.reordered(order, steps.map((outer * inner, count), digit), 2**bits)
    assert order is not None
    if inner != 1:
        line, rank, lane = poly.counters(3)
        steps.map(where.shape, order.at([line * inner + lane, rank]))
    return steps.nodes


def _as_index(value: Expr) -> Expr:
    return apply("arith.index_cast", value, type="index")


class _Steps:
    """Collects the operations of the passes. Their tensors are all of i64, with the lines as their first dimension."""

    def __init__(self, threads: int, location: Any) -> None:
        self.nodes: list[Node] = []
        self._threads, self._location = threads, location

    def map(self, shape: Shape, value: Expr) -> View:
        self.nodes.append(elementwise(shape, value, self._location))
        return View(self.nodes[-1].results[0], shape)

    def _opaque(self, name: str, operands: list[View], shape: Shape, **attributes: Any) -> Opaque:
        """An operation along each line of its operands."""
        lines = tuple(View(view.tensor, (view.shape[0], poly.product(view.shape[1:]), 1)) for view in operands)
        marks = {key: build.attribute(value) for key, value in attributes.items()}
        return Opaque(name, lines, (Tensor("i64", shape),), (), marks, self._location)

    def reordered(self, order: View | None, digits: View, base: int) -> View:
        """One pass: an order, or at first the given one, sorted by a digit for each of its elements."""
        lines, count = digits.shape
        self.nodes.append(self._opaque(SORT_RUNS, [digits], (4, lines, count), run=RUN))
        runs, run_count = View(self.nodes[-1].results[0], (4, lines, count)), poly.ceil_div(count, RUN)
        starts = self.map((lines, run_count, base + 1), _keys_below(runs))

        line, digit, run = poly.counters(3)
        counts = self.map((lines, base, run_count), starts.at([line, run, digit + 1]) - starts.at([line, run, digit]))
        scan = self._opaque(SCAN, [counts], (lines, base * run_count, 1), combiner="arith.addi")
        self.nodes += split_scan(scan, self._threads)
        ends = View(scan.results[0], counts.shape)

        line, rank = poly.counters(2)
        own, source = runs.at([2, line, rank]), runs.at([0, line, rank])
        from_end = starts.at([line, rank // RUN, _as_index(own + 1)]) - expr.word(rank % RUN)
        places = self.map(digits.shape, ends.at([line, _as_index(own), rank // RUN]) - from_end)
        moved = self.map(digits.shape, order.at([line, _as_index(source)]) if order else source)
        # Every element is replaced, so the digits only lend their memory.
        marks = {"combiner": "", DISTINCT: True, IN_PLACE: True}
        self.nodes.append(self._opaque(SCATTER, [digits, places, moved], (lines, count, 1), **marks))
        return View(self.nodes[-1].results[0], digits.shape)


def _keys_below(runs: View) -> Expr:
    """For loops over the lines, the runs and the digits: how many of a run's keys are smaller, found by halving."""
    line, run, digit = poly.counters(3)
    first, below = expr.word(run * RUN), expr.const(0, "i64")
    size = expr.word(poly.minimum(runs.shape[2] - run * RUN, RUN))
    for bit in reversed(range(RUN.bit_length())):
        further = below + (1 << bit)
        fits = compare("le", further, size)
        key = runs.at([2, line, _as_index(first + select(fits, further - 1, 0))])
        below = select(fits & compare("lt", key, expr.word(digit)), further, below)
    return below
