"""The scf dialect: in the host function, or as plain expressions in the body of a structured operation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.expr import Const, Expr, compare, select
from stepwell.to_linalg.builder import control
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.linalg.lowering import FALSE, TRUE, Item, Node, lowers
from stepwell.to_linalg.linalg.tensors import fitted

MOST_UNROLLED = 64  # iterations of a loop in a body


def boxed(node: Node, items: Sequence[Item]) -> list[Array]:
    return [item if isinstance(item, Array) else node.map((), lambda _: item) for item in items]


def unboxed(arrays: Sequence[Array], values: Any) -> list[Item]:
    return [x if isinstance(value.type, ir.RankedTensorType) else x.at(()) for x, value in zip(arrays, values)]


def _carried(node: Node, items: Sequence[Item], like: Sequence[Array]) -> list[Array]:
    return [fitted(node, x, old.shape) for x, old in zip(boxed(node, items), like)]


@lowers("scf.if")
def branch(node: Node, condition: Expr) -> list[Item]:
    def side(inner: Node, number: int) -> list[Any]:
        return inner.run(node.block(number)) if len(node.source.regions[number].blocks) else []

    condition = node.folded(condition)
    if condition in (TRUE, FALSE):
        return side(node, condition is FALSE)
    if node.loops is not None:
        first = side(replace(node, skipped=node.skipped | ~condition), 0)
        second = side(replace(node, skipped=node.skipped | condition), 1)
        return [select(condition, a, b) for a, b in zip(first, second)]
    results = control.branch(
        node, boxed(node, [condition])[0], lambda op: boxed(op, side(op, 0)), lambda op: boxed(op, side(op, 1))
    )
    return unboxed(results, node.source.results)


@lowers("scf.for")
def counted_loop(node: Node, low: Expr, high: Expr, step: Expr, *start: Item) -> list[Item]:
    unsigned = "unsignedCmp" in node.source.attributes
    low, high, step = map(node.folded, (low, high, step))
    if node.loops is not None:
        bounds = [int(bound.value) for bound in (low, high, step) if isinstance(bound, Const)]
        if unsigned or len(bounds) < 3 or bounds[2] < 1 or len(range(*bounds)) > MOST_UNROLLED:
            raise node.unsupported(f"is in a body, so it needs constant bounds and at most {MOST_UNROLLED} steps")
        state = list(start)
        for number in range(*bounds):
            state = node.run(node.block(), low.like(number), *state)
        return state
    node.ensure(compare("gt", step, 0, unsigned), "RuntimeError", "the step of a loop is not positive")

    def test(op: Node, counter: Array, *state: Array) -> list[Array]:
        return boxed(op, [compare("lt", counter.at(()), high, unsigned)])

    def advance(op: Node, *state: Array) -> list[Array]:
        counter = state[0].at(())
        results = op.run(node.block(), *unboxed(state, node.block().arguments))
        following = select(compare("gt", high - counter, step, unsigned=True), counter + step, high)  # never wraps
        return _carried(op, [following, *results], state)

    return unboxed(control.loop(node, boxed(node, [low, *start]), test, advance)[1:], node.source.results)


@lowers("scf.while")
def conditional_loop(node: Node, *start: Item) -> list[Item]:
    """Lower `scf.while` to a loop that carries what the first region gives: the condition and its values."""
    if node.loops is not None:
        raise node.unsupported("is not supported in the body of an operation")

    def advance(op: Node, *state: Array) -> list[Array]:
        results = op.run(node.block(1), *unboxed(state[1:], node.block(1).arguments))
        return _carried(op, op.run(node.block(0), *results), state)

    first = boxed(node, node.run(node.block(0), *start))
    return unboxed(control.loop(node, first, lambda op, flag, *rest: [flag], advance)[1:], node.source.results)
