"""Vectorize a nest with no reduction, one line of its innermost loop at a time."""

import functools
import itertools
from dataclasses import dataclass

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Expr, Index, Load
from stepwell.ir.loops.nest import Nest
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.lowering.description import Core
from stepwell.lowering.emit.code import Code
from stepwell.lowering.emit.short_strides import load_shuffled, store_pairs
from stepwell.lowering.emit.sweep import Sweep
from stepwell.lowering.emit.vectorizer import TRANSPOSED_ROWS, Lanes, Point, Vectorizer, all_of

UNROLLED_OPERATIONS = 24  # enough work in an iteration to hide the loop's own
LIGHT_OPERATIONS = 3  # for each gather: as scalars they take no longer than putting the lanes together


@dataclass(frozen=True)
class Lines:
    """A nest with no reduction, as lines of its innermost loop, which are covered with vectors of `width` lanes."""

    nest: Nest
    width: int
    across: Atom | None  # a loop along which a load is contiguous instead: lines are then done four at a time

    @staticmethod
    def of(nest: Nest, core: Core) -> "Lines":
        if not nest.sizes:
            nest = nest.with_loops((1,), 1, ())
        nest = nest.unrolled().coalesced() if nest.table_loop is not None else nest
        if len(nest.sizes) > 1 and nest.sizes[-1] == 2 and len(nest.stores) == 1 and poly.estimate(nest.sizes[-2]) > 2:
            nest = _with_pairs_unrolled(nest).coalesced()
        loop = poly.loop(len(nest.sizes) - 1)
        candidates = (
            poly.loop(number)
            for load in nest.loads
            if load.stride(loop) not in (0, 1) and not load.padding
            for number, size in enumerate(nest.sizes[:-1])
            if load.stride(poly.loop(number)) == 1 and poly.at_most(TRANSPOSED_ROWS, size)
        )
        return Lines(nest, core.lanes(nest.stores[0].tensor.type), next(candidates, None))

    @property
    def loop(self) -> Atom:
        return poly.loop(len(self.nest.sizes) - 1)

    @property
    def outer(self) -> Shape:
        """The sizes of the loops over lines."""
        sizes = enumerate(self.nest.sizes[:-1])
        return tuple(poly.ceil_div(size, TRANSPOSED_ROWS) if poly.loop(n) == self.across else size for n, size in sizes)

    @functools.cached_property
    def segments(self) -> list[tuple[Nest, Sweep]]:
        """The line, cut where padding or a concatenated piece begins or ends, so that each part tests nothing."""
        size, cuts = self.nest.sizes[-1], _cuts(self.nest, self.loop)
        cuts = {poly.minimum(poly.maximum(cut, 0), size) for cut in cuts} - {0, size}
        ends = [0, *sorted(cuts, key=poly.estimate), size]
        if not all(poly.at_most(a, b) for a, b in itertools.pairwise(ends)):
            ends = [0, size]
        result = []
        for start, stop in itertools.pairwise(ends):
            nest = _specialized(self.nest, self.loop, start, stop)
            result.append((nest, Sweep(self.loop, stop - start, *self._vectors_for(nest, start), start)))
        return result

    def _vectors_for(self, nest: Nest, start: Size) -> tuple[int, int]:
        """The lanes of a segment's vectors, and how many vectors make a group.

        A load that is not contiguous is written out lane by lane. Unrolling that gains nothing and is slow to compile,
        and unless its stride is a constant, a light nest does as well with no vectors at all.
        """
        somewhere = Point({}, Lanes(self.loop, start + poly.bounded_variable().poly * self.width, self.width))
        gathers = [load for load in nest.loads if self.loop in load.loops and not somewhere.reads_vector(load)]
        is_irregular = any(load.padding or not isinstance(load.stride(self.loop), int) for load in gathers)
        if is_irregular and not self.across and len(nest.parts) <= LIGHT_OPERATIONS * len(gathers):
            return 1, 1
        return self.width, 1 if gathers else max(1, min(4, UNROLLED_OPERATIONS // len(nest.parts)))

    def emit(self, code: Code) -> None:
        code.each(self.outer, lambda index: self.emit_line(code, index))

    def emit_line(self, code: Code, index: Shape, first: Size = 0, last: Size | None = None) -> None:
        """Emit one line, or a range of its groups of vectors if it has a single segment."""
        rows = [poly.bind_loops(index)]
        if self.across:
            # The last block overlaps the one before, and computes some lines again.
            top = code.name(
                poly.minimum(
                    rows[0][self.across] * TRANSPOSED_ROWS, self.nest.sizes[self.across.number] - TRANSPOSED_ROWS
                )
            )
            rows = [rows[0] | {self.across: top + row} for row in range(TRANSPOSED_ROWS)]

        def run(nest: Nest, sweep: Sweep) -> None:
            def body(group: list[Lanes]) -> None:
                vectorizer = Vectorizer(code)
                for lanes in group:
                    points = [Point(row, lanes) for row in rows]
                    for load in nest.loads:
                        if self.across and load.stride(self.across) == 1 and load.stride(self.loop) != 0:
                            vectorizer.transpose(load, points)
                        else:
                            for point in points:
                                load_shuffled(code, vectorizer, load, point)
                    store_pairs(code, vectorizer, nest.stores, points)

            sweep.emit(code, body, first, last)

        for nest, sweep in self.segments:
            padded = [load for load in nest.loads if load.padding]
            load = padded[0] if len(padded) == 1 and not self.across else None
            if (
                not load
                or not load.padding
                or any(self.loop in poly.variables(load.index[dim]) for dim in load.padded_dims)
            ):
                run(nest, sweep)
                continue
            # The whole line is inside the padding or outside it, so test once.
            inside = all_of(
                [code.in_bounds(poly.substitute(load.index[d], rows[0]), load.shape[d]) for d in load.padded_dims]
            )
            plain, filled = (
                nest.with_expressions(expr.replace(nest.values, {load: e}))
                for e in (load.with_padding(()), load.padding.fill)
            )
            code.when(inside, lambda: run(plain, sweep), lambda: run(filled, sweep))


def _with_pairs_unrolled(nest: Nest) -> Nest:
    """The same nest without its innermost loop, which runs twice, and with a store for each iteration of that."""
    outer = nest.sizes[:-1]
    halves = (_specialized(nest, poly.loop(len(outer)), part, part + 1) for part in range(2))
    moved = (half.with_loops(outer, len(outer), (*poly.counters(len(outer)), part)) for part, half in enumerate(halves))
    return Nest(outer, len(outer), tuple(half.stores[0] for half in moved))


def _margins(part: Expr) -> list[Size]:
    """The indices that an expression tests: each is positive just where its test holds."""
    if isinstance(part, Load):
        return [
            margin for dim in part.padded_dims for margin in (part.index[dim] + 1, part.shape[dim] - part.index[dim])
        ]
    if isinstance(part, Apply) and part.name == "arith.cmpi" and part.attributes == expr.SIGNED_LESS:
        a, b = part.args
        return [b.value - a.value] if isinstance(a, Index) and isinstance(b, Index) else []
    return []


def _cuts(nest: Nest, loop: Atom) -> set[Size]:
    """The positions along a loop at which one of the nest's tests changes its outcome."""
    cuts = set()
    for margin in (margin for part in nest.parts for margin in _margins(part)):
        step = poly.coefficient(margin, loop)
        if poly.loops_in(margin) == {loop} and isinstance(step, int):
            fixed = margin - step * loop.poly
            cuts.add(poly.ceil_div(1 - fixed, step) if step > 0 else poly.ceil_div(fixed, -step))
    return cuts


def _specialized(nest: Nest, loop: Atom, start: Size, stop: Size) -> Nest:
    """Fold the tests that come out the same way throughout a range of the innermost loop."""
    sizes = (*nest.sizes[:-1], stop - start)

    def outcome(margin: Size) -> bool | None:
        bounds = poly.extent(poly.substitute(margin, {loop: loop.poly + start}), sizes)
        return (
            None
            if bounds is None
            else True
            if poly.at_most(1, bounds[0])
            else False
            if poly.at_most(bounds[1], 0)
            else None
        )

    def rule(part: Expr) -> Expr:
        outcomes = [outcome(margin) for margin in _margins(part)]
        if isinstance(part, Load) and part.padding:
            if False in outcomes:
                return part.padding.fill
            return part.with_padding(
                dim for n, dim in enumerate(part.padding.dims) if None in outcomes[2 * n : 2 * n + 2]
            )
        if isinstance(part, Load) and part.stride(loop) is None and isinstance(sizes[-1], int) and sizes[-1]:
            # A position that is clamped may be so nowhere in the range, or everywhere.
            inside = poly.bounded_variable(0, sizes[-1] - 1)
            moved = (poly.substitute(position, {loop: inside.poly + start}) for position in part.index)
            index = tuple(poly.substitute(position, {inside: loop.poly - start}) for position in moved)
            simpler = Load(part.tensor, part.shape, index, None, part.args)
            return part if simpler.stride(loop) is None else simpler
        return expr.const(outcomes[0], "i1") if outcomes and outcomes[0] is not None else part

    return nest.with_expressions(expr.rewrite(nest.values, rule))
