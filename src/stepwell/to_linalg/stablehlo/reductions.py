"""Reductions by a region, along whole dimensions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Const, Expr, before, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.stablehlo.lowering import Node, lowers, others, placed

Combiner: TypeAlias = Callable[[Expr, Expr], Expr]
_KINDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_BITWISE: dict[str, Combiner] = {"and": Expr.__and__, "or": Expr.__or__, "xor": Expr.__xor__}


def plain_combiner(op: Node, number: int = 0) -> Combiner | None:
    """A region as the associative operation that the schedules know, or None if it is any other function.

    The result computes in `op.compute`.
    """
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
    combine = plain_combiner(op)
    types = [op.compute] if combine else [dtype for _, dtype in op.results]
    function = (lambda a, b: (combine(a, b),)) if combine else op.on_scalars(*types, *types)
    firsts = [op.read(start, (), dtype) for start, dtype in zip(starts, types)]
    is_fixed = all(isinstance(first, Const) for first in firsts)

    # A reduction starts from constants, so any other start is taken in its first step.
    def step(index: Shape, position: Shape, *old: Expr) -> Sequence[Expr]:
        if not is_fixed:
            old = tuple(select(before(sum(position), 1), first, value) for first, value in zip(firsts, old))
        return function(*old, *(term(number, index, position, dtype) for number, dtype in enumerate(types)))

    totals = op.fold(shape, window, firsts if is_fixed else [first.like(0) for first in firsts], step)
    if not is_fixed:
        is_empty = before(poly.product(window), 1)
        totals = [op.map(shape, lambda i: select(is_empty, first, x.at(i))) for first, x in zip(firsts, totals)]
    return [
        op.rounded(Array(total.tensor, total.shape, dtype), wanted)
        for total, dtype, (_, wanted) in zip(totals, types, op.results)
    ]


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
