"""A loop nest: one structured operation, or a reduction together with the elementwise operation that finishes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Index, Load, Tensor
from stepwell.ir.loops.function import Function, Generic, Opaque
from stepwell.ir.loops.poly import Binding, Shape, Size


@dataclass(frozen=True)
class Store:
    tensor: Tensor
    offset: Size
    value: Expr  # of the accumulators, once the reduction loops are done


@dataclass(frozen=True)
class OuterLevel:
    """The outer of a reduction's two levels, as in a sum over blocks of a scale times each block's own sum.

    The nest's `init` and `update` are then the inner level, which starts again in each iteration of the outer one.
    """

    loops: int  # how many of the reduction loops it has: they are the first ones
    update: Expr  # in which accumulator 0 is its own total, and accumulator 1 is the inner level's result
    init: Expr


@dataclass(frozen=True, eq=False)
class Nest:
    """Parallel loops, then reduction loops that update accumulators, and the stores that follow those.

    Its loads count by their `offset` alone: after loops merge, an index may overrun an unpadded dimension.
    """

    sizes: Shape
    parallel: int
    stores: tuple[Store, ...]
    update: tuple[Expr, ...] = ()
    init: tuple[Expr, ...] = ()
    sources: tuple[Generic, ...] = field(default=(), repr=False)
    outer_level: OuterLevel | None = None

    @staticmethod
    def of(node: Generic) -> Nest:
        offset = poly.linearize(poly.counters(node.parallel), node.shape)
        values = [Accumulator(n, e.type) for n, e in enumerate(node.init)] or node.body
        stores = tuple(Store(result, offset, value) for result, value in zip(node.results, values))
        return Nest(node.sizes, node.parallel, stores, node.body if node.init else (), node.init, (node,))

    @property
    def shape(self) -> Shape:
        return self.sizes[: self.parallel]

    @property
    def values(self) -> tuple[Expr, ...]:
        return tuple(store.value for store in self.stores)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """The values, the update and the initial values, and then those of the outer level if there is one."""
        outer = (self.outer_level.update, self.outer_level.init) if self.outer_level else ()
        return self.values + self.update + self.init + outer

    @property
    def first_inner_loop(self) -> int:
        """The number of the first loop over which `update` runs."""
        return self.parallel + (self.outer_level.loops if self.outer_level else 0)

    @cached_property
    def parts(self) -> list[Expr]:
        return expr.walk(self.expressions)

    @cached_property
    def loads(self) -> list[Load]:
        return [part for part in self.parts if isinstance(part, Load)]

    def with_expressions(self, roots: Sequence[Expr]) -> Nest:
        """The same nest with other `expressions`."""
        first, second = len(self.stores), len(self.stores) + len(self.update)
        stores = tuple(replace(store, value=value) for store, value in zip(self.stores, roots))
        outer = self.outer_level and replace(self.outer_level, update=roots[-2], init=roots[-1])
        update, init = tuple(roots[first:second]), tuple(roots[second : second + len(self.init)])
        return replace(self, stores=stores, update=update, init=init, outer_level=outer)

    def with_loops(self, sizes: Sequence[Size], parallel: int, old_counters: Sequence[Size]) -> Nest:
        """The same computation over other loops, given each old counter in terms of the new ones."""
        binding = poly.bind_loops(old_counters)
        moved = self.with_expressions(expr.substitute(self.expressions, binding))
        stores = tuple(replace(store, offset=poly.substitute(store.offset, binding)) for store in moved.stores)
        return replace(moved, sizes=tuple(sizes), parallel=parallel, stores=stores)

    def with_split(self, number: int, outer: Size, inner: Size) -> Nest:
        new = poly.counters(len(self.sizes) + 1)
        old = (*new[:number], new[number] * inner + new[number + 1], *new[number + 2 :])
        return self.with_loops((*self.sizes[:number], outer, inner, *self.sizes[number + 1 :]), self.parallel + 1, old)

    def with_boundary(self, rows: Size) -> tuple[Nest, int] | None:
        """Split a parallel loop if need be, so that the first few run `rows` times in all. Also returns how many."""
        for number in range(self.parallel + 1):
            outer = poly.exact_quotient(rows, poly.product(self.sizes[:number]))
            if outer == 1:
                return self, number
            if (
                outer is not None
                and number < self.parallel
                and (inner := poly.exact_quotient(self.sizes[number], outer)) not in (None, 1)
            ):
                return self.with_split(number, outer, inner or 0), number + 1
        return None

    def inside(self, outer: Sequence[Size]) -> Nest:
        """The nest of the loops that remain, for given values of the first ones."""
        rest = self.sizes[len(outer) :]
        return self.with_loops(rest, self.parallel - len(outer), (*outer, *poly.counters(len(rest))))

    def coalesced(self, first: int = 0, last: int | None = None) -> Nest:
        """Merge neighbouring loops, among those in a range, that step through memory as one."""
        nest = self
        for number in reversed(range(first, (len(self.sizes) if last is None else last) - 1)):
            outer, inner = poly.loop(number), poly.loop(number + 1)
            merged = {outer: 0, inner: outer.poly * nest.sizes[number + 1] + inner.poly}
            if number + 1 not in (nest.parallel, nest.first_inner_loop) and nest._is_unchanged_by(merged):
                new = poly.counters(len(nest.sizes) - 1)
                sizes = (*nest.sizes[:number], nest.sizes[number] * nest.sizes[number + 1], *nest.sizes[number + 2 :])
                if nest.outer_level and nest.parallel <= number < nest.first_inner_loop:
                    nest = replace(nest, outer_level=replace(nest.outer_level, loops=nest.outer_level.loops - 1))
                nest = nest.with_loops(
                    sizes, nest.parallel - (number < nest.parallel), (*new[:number], 0, *new[number:])
                )
        return nest

    def _is_unchanged_by(self, binding: Binding) -> bool:
        indices = [store.offset for store in self.stores]
        for part in self.parts:
            indices += (
                [part.offset, *(part.index[d] for d in part.padded_dims)] if isinstance(part, Load) else part.indices
            )
        return all(poly.substitute(index, binding) == index for index in indices)

    def within_row(self, outer: int, row_tensors: Mapping[Tensor, Tensor]) -> Nest:
        """Read some tensors from others that hold only the current row, which the first `outer` loops choose."""
        first_row = poly.bind_loops([0] * outer)

        def rule(part: Expr) -> Expr:
            if isinstance(part, Load) and (row := row_tensors.get(part.tensor)):
                return expr.load(row, [row.count], [poly.substitute(part.offset, first_row)])
            return part

        return self.with_expressions(expr.rewrite(self.expressions, rule))

    @cached_property
    def reduces_along_memory(self) -> bool:
        """Whether this is a reduction to vectorize along its innermost loop, such as a row's sum or a dot product."""
        if idioms.reduced_term(self.update) is None or self.parallel == len(self.sizes) or self.outer_level:
            return False
        loads, last = expr.loads(self.update), poly.loop(len(self.sizes) - 1)
        if any(_is_window(load, self.parallel) for load in loads):
            return False
        if self.parallel and any(idioms.panel_of(load, poly.loop(self.parallel - 1)) for load in loads):
            return False
        operands = idioms.factors(self.update)
        if operands and min(self._reuse(load) for load in operands) >= MIN_REUSE:
            return False
        return self.parallel == 0 or ({load.stride(last) for load in loads} | {0} == {0, 1})

    @cached_property
    def table_loop(self) -> int | None:
        """A short outer loop that picks among formulas of the same loads, which share their work if it is unrolled."""
        if self.update or len(self.loads) < 2:
            return None
        others = [index for part in self.parts if not _is_threshold(part) for arg in part.args for index in arg.indices]
        others += [index for part in (*self.loads, *self.values) for index in part.indices]
        tested = {loop for part in self.parts if _is_threshold(part) for loop in part.loops}
        for loop in sorted(tested.difference(*map(poly.loops_in, others))):
            size = self.sizes[loop.number]
            if loop.number < len(self.sizes) - 1 and isinstance(size, int) and size <= MOST_UNROLLED:
                return loop.number
        return None

    def unrolled(self) -> Nest:
        """The same nest without its `table_loop`, and with stores for each iteration of that."""
        if (number := self.table_loop) is None:
            return self
        sizes, new = self.sizes[:number] + self.sizes[number + 1 :], poly.counters(len(self.sizes) - 1)
        stores: list[Store] = []
        for value in range(poly.estimate(self.sizes[number])):
            own = [part for part in self.parts if _is_threshold(part) and part.loops == {poly.loop(number)}]
            outcomes = {part: expr.before(value, part.args[1].indices[0]) for part in own}
            one = self.with_expressions(expr.replace(self.values, outcomes))
            stores += one.with_loops(sizes, len(sizes), (*new[:number], value, *new[number:])).stores
        return Nest(sizes, len(sizes), tuple(stores))

    def _reuse(self, load: Load) -> int:
        return poly.estimate(poly.product(s for n, s in enumerate(self.sizes) if poly.loop(n) not in load.loops))


def _is_window(load: Load, parallel: int) -> bool:
    """Whether a load slides a window. One that moves in long steps only reads the parts of a long row."""
    sliding = idioms.sliding_loops(load, parallel)
    return any(load.padding or idioms.spacing(load, loop) < LONG_STEP for loop in sliding)


def _is_threshold(part: Expr) -> bool:
    """Whether an expression is `counter < constant`, for a loop's counter itself and no function of it."""
    if not isinstance(part, Apply) or part.name != "arith.cmpi" or part.attributes != expr.SIGNED_LESS:
        return False
    a, b = part.args
    atom = poly.as_atom(a.value) if isinstance(a, Index) else None
    return atom is not None and atom.kind == "loop" and isinstance(b, Index) and isinstance(b.value, int)


LONG_STEP = 1024  # elements
MOST_EXPANSION = 4  # how many times longer than its reductions a row's other work may be, where one block takes it
MOST_UNROLLED = 36  # a Winograd tile
MIN_REUSE = 3  # how often a contraction must use each element before register tiles beat plain dot products


def with_epilogue(reduction: Generic, consumer: Generic) -> Nest | None:
    """One nest for a reduction and an elementwise operation that reads each of its elements in place."""
    first, second = Nest.of(reduction), Nest.of(consumer)
    (result,) = reduction.results
    reads = [load for load in consumer.loads if load.tensor is result]
    if result.count != consumer.results[0].count or any(
        e.padding or e.offset != second.stores[0].offset for e in reads
    ):
        return None
    second = second.with_expressions(expr.replace(second.values, dict.fromkeys(reads, first.values[0])))
    for count in range(1, max(reduction.parallel, consumer.parallel) + 1):
        for shape in (reduction.shape, consumer.shape):
            splits = [nest.with_boundary(poly.product(shape[:count])) for nest in (first, second)]
            if not (splits[0] and splits[1]):
                return None
            first, second = splits[0][0], splits[1][0]
    if first.sizes[: first.parallel] != second.sizes:
        return None
    nest = replace(first, stores=second.stores, sources=(reduction, consumer))
    # The reduction was laid out for its innermost parallel loop, which must stay whole.
    merged = nest.coalesced()
    whole = (
        not reduction.shape or poly.exact_quotient(merged.sizes[merged.parallel - 1], reduction.shape[-1]) is not None
    )
    return nest if whole else None


def nests_of(function: Function) -> list[Nest | Opaque]:
    """A function's operations in order, with each elementwise one joined to the last reduction that only it reads."""
    users, returned = function.users(), function.returned()
    found: dict[Generic | Opaque, Nest | Opaque] = {}
    reductions: dict[Tensor, tuple[int, Generic]] = {}
    for position, node in enumerate(function.nodes):
        found[node] = Nest.of(node) if isinstance(node, Generic) else node
        if isinstance(node, Opaque) or len(node.results) != 1:
            continue
        if node.is_reduction:
            if len(users[node.results[0]]) == 1 and node.results[0] not in returned:
                reductions[node.results[0]] = position, node
            continue
        for _, reduction in sorted(
            (reductions[tensor] for tensor in node.inputs if tensor in reductions), reverse=True
        ):
            if nest := with_epilogue(reduction, node):
                found[node] = nest
                del found[reduction]
                break
    return list(found.values())


def shared_rows(nests: Sequence[Nest], for_cpu: bool = False) -> Size | None:
    """The number of rows, if the nests can run one row at a time: each reads only its own row of the others.

    A row is what the first reduction reduces. A later one may reduce fixed parts of it, as to scale each block of a
    norm's result. That, and rows that lie inside two nests' `table_loop`s, only the CPU's schedule takes: `for_cpu`.
    So it does work that is far longer than the reductions, which on a GPU would be left to the few threads of those.
    """
    reductions = [nest for nest in nests if nest.update]
    tables = [nest.sizes[: nest.table_loop] for nest in nests if for_cpu and nest.table_loop]
    if not all(nest.reduces_along_memory for nest in reductions) or (not reductions and len(tables) < 2):
        return None
    if not for_cpu and not all(_is_about_as_long(nest, reductions) for nest in nests if not nest.update):
        return None
    shortest = min(tables, key=len, default=())
    rows = poly.product(reductions[0].sizes[: reductions[0].parallel] if reductions else shortest)
    for split in (nest.with_boundary(rows) for nest in reductions):
        if split is None:
            return None
        nest, outer = split
        if nest.parallel != outer and not (for_cpu and all(isinstance(size, int) for size in nest.sizes[outer:])):
            return None
    return rows if reads_own_rows(nests, rows) else None


def _is_about_as_long(nest: Nest, reductions: Sequence[Nest]) -> bool:
    """Whether a nest has at most a few times the iterations of one of some reductions, or just one for each result.

    Sizes are compared term by term, so that the answer is the same once a kernel has symbols of its own.
    """
    terms = poly.terms(poly.product(nest.sizes)).items()
    limits = (poly.terms(poly.product(sizes)) for other in reductions for sizes in (other.sizes, other.shape))
    return any(all(abs(n) <= MOST_EXPANSION * abs(limit.get(term, 0)) for term, n in terms) for limit in limits)


def reads_own_rows(nests: Sequence[Nest], rows: Size) -> bool:
    """Whether the nests' first loops make some number of rows, and each reads only its own row of the others."""
    made = {store.tensor for nest in nests for store in nest.stores}
    for whole in nests:
        split = whole.with_boundary(rows)
        if split is None:
            return False
        nest, outer = split
        row = poly.linearize(poly.counters(outer), nest.sizes[:outer])
        for load in (load for load in nest.loads if load.tensor in made):
            length = poly.exact_quotient(load.tensor.count, rows)
            if length is None or load.padding:
                return False
            within = load.offset - row * length
            if any(loop.number < outer for loop in poly.loops_in(within)) or not poly.stays_within(
                within, length, nest.sizes
            ):
                return False
    return True
