"""Loops and branches, and the operations that only group values, order them or assert something of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stepwell.ir.loops.expr import compare
from stepwell.to_linalg.builder import control
from stepwell.to_linalg.builder.op import Array, Op
from stepwell.to_linalg.stablehlo.lowering import Node, lowers


def _require_tensors(op: Node) -> None:
    if not all(dtype for _, dtype in op.results):
        raise op.unsupported("carries a tuple or a token, which is not supported")


@lowers("while")
def while_(op: Node, *start: Array) -> list[Array]:
    """Lower a loop.

    What the body merely hands on is not carried, so that a weight stays a weight and a size stays known.
    """
    _require_tensors(op)
    test, step = op.regions
    carried = [number for number, source in enumerate(step.passes) if source != number]

    def whole(state: Sequence[Array]) -> list[Array]:
        return [state[carried.index(number)] if number in carried else x for number, x in enumerate(start)]

    def body(inner: Op, *state: Array) -> list[Array]:
        results = step(inner, *whole(state))
        return [replace(op, scope=inner.scope).conform(results[number], start[number].shape) for number in carried]

    if not carried:
        return list(start)
    return whole(control.loop(op, [start[n] for n in carried], lambda inner, *state: test(inner, *whole(state)), body))


@lowers("if")
def if_(op: Node, flag: Array) -> Sequence[Array]:
    _require_tensors(op)
    return control.branch(op, flag, op.regions[0], op.regions[1])


@lowers("case")
def case(op: Node, index: Array) -> Sequence[Array]:
    """Run the branch that an index picks. An index that is out of range takes the last branch."""
    _require_tensors(op)

    def among(inner: Op, first: int, end: int) -> Sequence[Array]:
        if end - first == 1:
            return op.regions[first](inner)
        middle = (first + end) // 2
        flag = inner.map((), lambda _: compare("lt", index.at(()), middle, unsigned=True))
        return control.branch(inner, flag, lambda op: among(op, first, middle), lambda op: among(op, middle, end))

    return among(op, 0, len(op.regions))


@lowers("tuple")
def tuple_(op: Node, *items: Any) -> list[Any]:
    return [items]


@lowers("get_tuple_element")
def get_tuple_element(op: Node, items: Sequence[Any], *, index: int) -> list[Any]:
    return [items[index]]


@lowers("create_token", "after_all")
def token(op: Node, *tokens: None) -> list[None]:
    return [None]


@lowers("optimization_barrier", "copy", "tensor.cast", "sdy.sharding_constraint", "sdy.reshard")
@lowers("@Sharding", "@LayoutConstraint", "@annotate_device_placement", "@xla.sdy.FuncResultSharding")
def unchanged(op: Node, *operands: Any) -> Sequence[Any]:
    """Return the operands of a hint on order or placement, which means nothing on one device."""
    return operands


@lowers("@shape_assertion")
def shape_assertion(op: Node, holds: Array, *values: Array, error_message: str = "a shape does not fit") -> list[Array]:
    """Check one of JAX's conditions on shapes. Its message has "?" for each value that is known only at run time."""
    message = re.sub(r"\{\d+\}", "?", re.split(r" (?:Obtained dimension variables|Please see)", error_message)[0])
    op.check((), holds.at, "InputError", message.rstrip("."))
    return []
