"""Reductions by a region, along whole dimensions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stepwell.frontends.builder import dtypes
from stepwell.frontends.builder.op import Array, scalar
from stepwell.frontends.stablehlo.lowering import Node, lowers, others, placed
from stepwell.ir.expr import Const, Expr
from stepwell.ir.poly import Shape, Size

Combiner: TypeAlias = Callable[[Expr, Expr], Expr]
_KINDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_BITWISE: dict[str, Combiner] = {"and": Expr.__and__, "or": Expr.__or__, "xor": Expr.__xor__}


def plain_combiner(op: Node, number: int = 0) -> Combiner | None:
    """A region that is one associative operation, in the form that the schedules know. It computes in `op.compute`."""
    name = op.regions[number].combiner
    return (lambda a, b: dtypes.combine(_KINDS[name], a, b, op.compute)) if name in _KINDS else _BITWISE.get(name)


def fold(
    op: Node,
    shape: Sequence[Size],
    window: Sequence[Size],
    starts: Sequence[Array],
    term: Callable[[int, Shape, Shape, str], Expr],
) -> list[Array]:
    """Combine `term(operand's number, index, position in the window, dtype)` by the node's region."""
    types = [dtype for _, dtype in op.results]
    if combine := plain_combiner(op):
        start = op.read(starts[0])
        start = scalar(start.value, op.compute) if isinstance(start, Const) else starts[0].at((), op.compute)
        (total,) = op.fold(shape, window, [start], lambda i, at, old: [combine(old, term(0, i, at, op.compute))])
        return [op.rounded(Array(total.tensor, total.shape, op.compute), op.dtype)]
    function = op.on_scalars(*types, *types)
    totals = op.fold(
        shape,
        window,
        [op.read(start, (), dtype) for start, dtype in zip(starts, types)],
        lambda i, at, *old: function(*old, *(term(number, i, at, dtype) for number, dtype in enumerate(types))),
    )
    return [Array(total.tensor, total.shape, dtype) for total, dtype in zip(totals, types)]


@lowers("reduce")
def reduce(op: Node, *operands: Array, dimensions: Sequence[int]) -> list[Array]:
    inputs, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    shape, reduced = op.common(*(x.shape for x in inputs)), sorted(dimensions)
    kept = others(len(shape), reduced)
    return fold(
        op,
        [shape[dim] for dim in kept],
        [shape[dim] for dim in reduced],
        starts,
        lambda number, index, position, dtype: inputs[number].at(placed(kept + reduced, index + position), dtype),
    )
