"""Collect the operations that a pass adds, without adding any twice."""

from collections.abc import Sequence
from typing import Any

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Load, Tensor
from stepwell.ir.loops.function import WORDS, Generic, Node, Opaque, View
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.reindex import tidy


class SharedNodes:
    """A function's operations so far, in `nodes`. New ones get the `location` that is set at the time."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.location: Any = None
        self._results: dict[object, Tensor] = {}

    def map(self, shape: Sequence[Size], value: Expr) -> Tensor:
        return self._add(tuple(shape), len(shape), value, ())

    def reduce(self, shape: Sequence[Size], sizes: Sequence[Size], combiner: str, term: Expr) -> Tensor:
        """Combine a term, by an operation of arith, over loops of the given `sizes` that follow those of `shape`."""
        update = Apply(f"arith.{combiner}", term.type, (Accumulator(0, term.type), term), ())
        start = idioms.identity(update)
        assert start is not None
        return self._add((*shape, *sizes), len(shape), update, (start,))

    def words(self, tensor: Tensor) -> Tensor:
        """The same memory as 32-bit words, along its last dimension."""
        if tensor not in self._results:
            group = 32 // expr.bit_width(tensor.type)
            self._results[tensor] = words = Tensor("i32", (*tensor.shape[:-1], tensor.shape[-1] // group))
            self.nodes.append(Opaque(WORDS, (View(tensor, tensor.shape),), (words,), location=self.location))
        return self._results[tensor]

    def _add(self, sizes: tuple[Size, ...], parallel: int, value: Expr, init: tuple[Expr, ...]) -> Tensor:
        (value,) = expr.rewrite([value], lambda part: tidy(part, sizes) if isinstance(part, Load) else part)
        key = sizes, parallel, value
        if key not in self._results:
            self._results[key] = result = Tensor(value.type, sizes[:parallel])
            self.nodes.append(Generic(sizes, parallel, (result,), (value,), init, self.location))
        return self._results[key]


def element_of(tensor: Tensor, index: Sequence[Size] | None = None) -> Load:
    """A load of a tensor in its own shape, by default at the first loops."""
    return View(tensor, tensor.shape).at(poly.counters(len(tensor.shape)) if index is None else index)
