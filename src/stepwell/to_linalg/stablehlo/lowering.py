"""What the lowering of a StableHLO operation works with: the node, its regions, and the registry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Const, Expr, Load, Tensor
from stepwell.ir.loops.function import Generic
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import constants, dtypes
from stepwell.to_linalg.builder.op import Array, Op, Position


@dataclass(frozen=True)
class Region:
    """A `control.Body`, and what can be told of it without converting it."""

    convert: Callable[..., Sequence[Array]]
    combiner: str  # the operation that it applies to its two arguments, if it does nothing else
    passes: Sequence[int | None]  # for each result, the argument that it merely hands on

    def __call__(self, op: Op, *arguments: Array) -> Sequence[Array]:
        return self.convert(op, *arguments)


@dataclass(frozen=True)
class Node(Op):
    """The operation that is being lowered.

    Its results have the dtypes that the module declares, but no shapes until `giving` states them.
    """

    declared: Sequence[Sequence[int | None]]  # the results' dimensions, with None for an open one
    regions: Sequence[Region]
    uniform: dict[Tensor, Expr]  # the tensors that hold one constant throughout

    def result_shape(self, given: Array | Sequence[Size] | None, number: int = 0) -> Shape:
        """A result's shape: from `given`, which an operation's dynamic form has, or else from the result's type."""
        if given is not None:
            return self.sizes(given)
        if None in self.declared[number]:
            raise self.invalid("has a result with an open dimension")
        return tuple(size or 0 for size in self.declared[number])

    def map(self, shape: Sequence[Size], value: Callable[[Shape], Expr], dtype: str | None = None) -> Array:
        body = value(poly.counters(len(shape)))
        result = super().map(shape, lambda _: body, dtype)
        if isinstance(body, Const):
            self.uniform[result.tensor] = body
        return result

    def read(self, x: Array, index: Position = (), dtype: str | None = None) -> Expr:
        """An element, as a constant if it is one."""
        value, dtype = self.uniform.get(x.tensor) or x.at(index), dtype or x.dtype
        if isinstance(value, Const) and dtype == dtypes.widened(x.dtype):
            return expr.const(value.value, dtypes.storage(dtype))
        return dtypes.convert(value, x.dtype, dtype)

    def rounded(self, x: Array, dtype: str) -> Array:
        return self.giving((x.shape, dtype)).finish(x)

    def common(self, *shapes: Sequence[Size]) -> Shape:
        """Require some shapes to be equal, and return the simplest. Open sizes are compared in each call."""
        return tuple(self.same_size(sizes) for sizes in zip(*shapes))

    def conform(self, x: Array, shape: Sequence[Size | None]) -> Array:
        """An array under another way of writing its shape. None leaves a dimension as it is."""
        wanted = tuple(old if new is None else new for old, new in zip(x.shape, shape))
        self.common(x.shape, wanted)
        return x if wanted == x.shape else self.map(wanted, x.at, x.dtype)

    def sizes(self, given: Array | Sequence[Size], low: float = 0) -> Shape:
        """Sizes from an attribute, or from the operand that the dynamic form of an operation has in its place."""
        return constants.sizes(self, given, low) if isinstance(given, Array) else tuple(given)

    def on_scalars(self, *types: str, number: int = 0) -> Callable[..., tuple[Expr, ...]]:
        """A region that takes and returns tensors of rank 0, as a function of expressions."""
        arguments = [Array(Tensor(dtypes.storage(dtype), ()), (), dtype) for dtype in types]
        scope = self.scope.nested([x.tensor for x in arguments])
        results = self.regions[number](replace(self, scope=scope), *arguments)
        scope.function.outputs = [x.view for x in results]
        scope.function.drop_dead_nodes()
        made: dict[Tensor, Expr] = {}
        for node in scope.function.nodes:
            if not isinstance(node, Generic) or poly.product(node.sizes) != 1 or node.is_reduction:
                raise self.unsupported("has a region that does more than compute on scalars")
            body = expr.substitute(node.body, poly.bind_loops([0] * len(node.sizes)))
            made.update(zip(node.results, _inlined(body, made)))
        roots = _inlined([x.at([0] * x.rank) for x in results], made)
        return lambda *values: _inlined(roots, {x.tensor: value for x, value in zip(arguments, values)})


def _inlined(roots: Sequence[Expr], values: dict[Tensor, Expr]) -> tuple[Expr, ...]:
    return expr.rewrite(roots, lambda part: values.get(part.tensor, part) if isinstance(part, Load) else part)


def others(rank: int, *taken: Sequence[int]) -> list[int]:
    """The dimensions that are in none of some lists."""
    return [dim for dim in range(rank) if not any(dim in dims for dims in taken)]


def placed(dims: Sequence[int], items: Sequence[Any]) -> list[Any]:
    """Items in the order of the dimensions that they belong to."""
    return [item for _, item in sorted(zip(dims, items), key=lambda pair: pair[0])]


Lowering = TypeVar("Lowering", bound=Callable[..., Any])
LOWERINGS: dict[str, Callable[..., Any]] = {}


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Register the lowering of operations, by their names without the dialect, or of custom calls, by "@target".

    It takes a `Node`, the operands, and those attributes that it has parameters for.
    """

    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register
