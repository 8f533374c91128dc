"""Evaluate the body of a structured operation for all of its iterations at once.

Each expression becomes a tensor with one dimension for each loop that it depends on. A load becomes a pad, a reverse
and a slice along each dimension that one loop steps through, and a gather along the others.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stepwell.export import arithmetic
from stepwell.export.code import (
    Array,
    Code,
    compare,
    concatenate,
    emit,
    integers,
    is_fixed,
    numbering,
    pointwise,
    scalar,
    transpose,
)
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, Index, Load
from stepwell.ir.loops.function import View
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.ir.loops.reindex import tidy


@dataclass(frozen=True)
class Spread:
    """An array, and the loop that each of its dimensions stands for."""

    array: Array
    loops: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Run:
    """The positions `start + step * loop` along one dimension; without a loop, just `start`."""

    start: Size
    step: Size = 1
    loop: int | None = None


class Grid:
    def __init__(
        self, code: Code, sizes: Sequence[Size], known: Mapping[Expr, Spread] = {}, fixed: Mapping[int, Array] = {}
    ) -> None:
        """`sizes` are those of the loops. `known` has the accumulators, and `fixed` the counters of outer loops."""
        self.code, self.sizes = code, tuple(sizes)
        self._known, self._fixed = dict(known), fixed

    def shape(self, loops: Iterable[int]) -> Shape:
        return tuple(self.sizes[loop] for loop in loops)

    def arrange(self, spread: Spread, loops: Sequence[int]) -> Array:
        """Transpose and broadcast a value to one dimension for each of `loops`. Any loop left out must run once."""
        kept = [loop for loop in spread.loops if loop in loops]
        ordered = [loop for loop in loops if loop in kept]
        array = self.code.reshape(spread.array, self.shape(kept))
        if [n for n in kept if self.sizes[n] != 1] == [n for n in ordered if self.sizes[n] != 1]:
            array = self.code.reshape(array, self.shape(ordered))
        else:
            array = transpose(array, [kept.index(loop) for loop in ordered])
        return self.code.broadcast(array, self.shape(loops), [loops.index(loop) for loop in ordered])

    def over(self, root: Expr, loops: Sequence[int]) -> Array:
        return self.arrange(self.evaluate(root), loops)

    def evaluate(self, root: Expr) -> Spread:
        (root,) = expr.rewrite([root], arithmetic.expansion)
        for part in expr.walk([root]):
            if part not in self._known:
                self._known[part] = self._compute(part, [self._known[arg] for arg in part.args])
        return self._known[root]

    def _compute(self, part: Expr, args: list[Spread]) -> Spread:
        if isinstance(part, Const):
            return Spread(scalar(part.value, part.type))
        if isinstance(part, Index):
            loops = self._loops_in([part.value], [])
            return Spread(self._index(part.value, [], loops), loops)
        if isinstance(part, Load):
            return self._load(part, args)
        assert isinstance(part, Apply)
        loops = self._loops_in([], args)
        return Spread(arithmetic.compute(self.code, part, [self.arrange(arg, loops) for arg in args]), loops)

    def _loops_in(self, indices: Sequence[Size], args: Sequence[Spread]) -> tuple[int, ...]:
        counted = {atom.number for index in indices for atom in poly.loops_in(index)} - set(self._fixed)
        return tuple(sorted(counted.union(*(arg.loops for arg in args))))

    def _index(self, index: Size, args: Sequence[Spread], loops: Sequence[int]) -> Array:
        def variable(atom: Atom) -> Array:
            if atom.kind == "operand":
                return self.arrange(args[atom.number], loops)
            if atom.kind == "symbol":
                return self.arrange(Spread(self.code.symbol(atom)), loops)
            if atom.number in self._fixed:
                return self.arrange(Spread(self._fixed[atom.number]), loops)
            return self.code.iota(self.shape(loops), loops.index(atom.number))

        return self.code.polynomial(index, self.shape(loops), variable)

    def _load(self, load: Load, args: list[Spread]) -> Spread:
        if 0 in load.shape:
            return self.evaluate(load.padding.fill if load.padding else expr.const(0, load.type))
        if not load.args and any(len(poly.loops_in(index)) > 1 for index in load.index):
            load = tidy(load, self.sizes)  # several loops in one index are often a reshape
        runs = self._runs(load)
        array = self._cut(load, runs)
        dims = [dim for dim, run in enumerate(runs) if not run or run.loop is not None]
        array = self.code.reshape(array, [array.shape[dim] for dim in dims])
        loops = [run.loop if (run := runs[dim]) else None for dim in dims]
        if None not in loops:
            return Spread(array, tuple(loop for loop in loops if loop is not None))
        gathered = self._gather(array, loops, [load.index[dim] for dim in dims if not runs[dim]], args)
        for dim in (dim for dim in load.padded_dims if not runs[dim]):
            gathered = self._masked(gathered, load, dim, args)
        return gathered

    def _runs(self, load: Load) -> list[_Run | None]:
        """The run by which a load steps through each dimension, or None for a dimension where it is irregular."""
        runs: list[_Run | None] = []
        used = {atom.number for atom in load.loops}
        for dim, index in enumerate(load.index):
            start, moving = poly.split_constant(index)
            counters = [atom for atom in poly.variables(moving) if atom.kind != "symbol"]
            if not counters:
                # A dimension of one element takes the loop of one iteration in its place, which spares two reshapes.
                loop = dim + len(self.sizes) - len(load.index)
                is_free = loop >= 0 and self.sizes[loop] == 1 and loop not in used and loop not in self._fixed
                runs.append(_Run(start, 1, loop if is_free else None))
                continue
            step, loop = poly.coefficient(moving, counters[0]) or 0, counters[0].number
            is_regular = (
                len(counters) == 1
                and counters[0].kind == "loop"
                and (poly.at_most(1, step) or poly.at_most(step, -1))
                and not poly.loops_in(step)
                and loop not in (*self._fixed, *(run.loop for run in runs if run))
            )
            runs.append(_Run(start, step, loop) if is_regular else None)
        return runs

    def _cut(self, load: Load, runs: Sequence[_Run | None]) -> Array:
        """Pad, slice and reverse a load's tensor, to leave just the elements that each run steps on, in its order."""
        array = self.code.view(View(load.tensor, load.shape))
        low, high, starts, steps, counts = (list[Size]([0] * len(runs)) for _ in range(5))
        backward = []
        for dim, (run, size) in enumerate(zip(runs, load.shape)):
            counts[dim] = size if not run else 1 if run.loop is None else self.sizes[run.loop]
            starts[dim], steps[dim] = (run.start, run.step) if run else (0, 1)
            if poly.at_most(steps[dim], -1):
                backward.append(dim)
                starts[dim], steps[dim] = starts[dim] + (counts[dim] - 1) * steps[dim], -steps[dim]
            if dim in load.padded_dims:
                low[dim] = poly.maximum(-starts[dim], 0)
                high[dim] = poly.maximum(starts[dim] + (counts[dim] - 1) * steps[dim] + 1 - size, 0)
                starts[dim] += low[dim]
        if load.padding:
            array = self.code.pad(array, self.evaluate(load.padding.fill).array, low, high)
        array = self.code.slice(array, starts, steps, counts)
        return emit("reverse", [array], array.type, array.shape, dimensions=integers(backward)) if backward else array

    def _gather(
        self, array: Array, loops: Sequence[int | None], indices: Sequence[Size], args: Sequence[Spread]
    ) -> Spread:
        """Gather from an array at `indices`, which has one index for each dimension whose entry in `loops` is None."""
        batch = self._loops_in(indices, args)
        picked = [dim for dim, loop in enumerate(loops) if loop is None]
        paired = [dim for dim, loop in enumerate(loops) if loop in batch]
        whole = [loop for loop in loops if loop is not None and loop not in batch]
        order = sorted([*batch, *whole]) if whole == sorted(whole) else [*batch, *whole]
        columns = [self.code.reshape(self._index(i, args, batch), [*self.shape(batch), 1]) for i in indices]
        numbers = numbering(
            "gather",
            offset_dims=[order.index(loop) for loop in whole],
            collapsed_slice_dims=picked,
            operand_batching_dims=paired,
            start_indices_batching_dims=[batch.index(loops[dim]) for dim in paired],
            start_index_map=picked,
            index_vector_dim=len(batch),
        )
        window = [size if loop in whole else 1 for loop, size in zip(loops, array.shape)]
        operands, shape = [array, concatenate(columns, len(batch))], self.shape(order)
        if is_fixed(*window):
            gathered = emit(
                "gather", operands, array.type, shape, dimension_numbers=numbers, slice_sizes=integers(window)
            )
        else:
            operands.append(self.code.sizes(window))
            gathered = emit("dynamic_gather", operands, array.type, shape, dimension_numbers=numbers)
        return Spread(gathered, tuple(order))

    def _masked(self, gathered: Spread, load: Load, dim: int, args: Sequence[Spread]) -> Spread:
        """Replace gathered elements by the load's padding wherever their position was outside a dimension."""
        assert load.padding
        first, position, end = (self._index(i, args, gathered.loops) for i in (0, load.index[dim], load.shape[dim]))
        inside = pointwise("and", compare("le", first, position), compare("lt", position, end))
        return Spread(
            pointwise("select", inside, gathered.array, self.over(load.padding.fill, gathered.loops)), gathered.loops
        )
