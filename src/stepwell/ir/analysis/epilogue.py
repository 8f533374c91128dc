"""See what follows a contraction as a list of simple steps, of the kinds that an accelerator has instructions for."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from stepwell.ir.analysis.algebra import same_function
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, apply, is_float, is_op
from stepwell.ir.loops.poly import Atom

# Each is recognised in any form that is algebraically the same.
ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: apply("arith.maximumf" if is_float(x.type) else "arith.maxsi", x, x.like(0)),
    "gelu": lambda x: x * 0.5 * (1 + apply("math.erf", x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * 0.5 * (1 + apply("math.tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))),
    "silu": lambda x: x / (1 + apply("math.exp", -x)),
}
_BINARY = {"addf": "add", "addi": "add", "subf": "add", "subi": "add", "mulf": "multiply", "muli": "multiply"}
_MOST_PARTS = 40  # the most expressions in an activation, with a rounding after each of its operations


@dataclass(frozen=True)
class Step:
    """One step of an epilogue. It computes in the type of the sums, and rounds to `type`."""

    kind: str  # "convert", "add", "multiply", or an activation
    type: str
    operand: Expr | None = None  # the same in every row

    def applied(self, value: Expr, wide: str) -> Expr:
        value = value if value.type == wide else apply("arith.extf", value, type=wide)
        if self.operand:
            value = value + self.operand if self.kind == "add" else value * self.operand
        elif self.kind in ACTIVATIONS:
            value = ACTIVATIONS[self.kind](value)
        return value if self.type == wide else apply("arith.truncf", value, type=self.type)


def steps_of(value: Expr, wide: str, columns: Collection[Atom]) -> list[Step] | None:
    """The steps that make a value from its accumulator, with operands that depend on the loops `columns` alone."""
    if isinstance(value, Accumulator):
        return []
    inner = value.args[0] if is_op(value, "arith.truncf") else value
    if not isinstance(inner, Apply | Accumulator) or inner.type not in (wide, value.type):
        return None

    def after(source: Expr, step: Step) -> list[Step] | None:
        earlier = steps_of(source.args[0] if is_op(source, "arith.extf") else source, wide, columns)
        return None if earlier is None else [*earlier, step]

    if activation := _activation(inner, value.type):
        return after(activation[1], Step(activation[0], value.type))
    if isinstance(inner, Apply) and (kind := _BINARY.get(inner.name.removeprefix("arith."))):
        subtracts = inner.name.startswith("arith.sub")
        source, other = inner.args if inner.args[0].accumulates or subtracts else inner.args[::-1]
        if other.accumulates or not other.loops <= set(columns):
            return None
        other = other if other.type == wide else apply("arith.extf", other, type=wide)
        return after(source, Step(kind, value.type, -other if subtracts else other))
    return None if inner is value else after(inner, Step("convert", value.type))


def _activation(value: Expr, type: str) -> tuple[str, Expr] | None:
    """The name of the activation that a value is, and its operand, or None if it is no activation."""
    x = Accumulator(1, value.type)
    for source in reversed(expr.walk([value])[:-1]):
        if not source.accumulates or source.type != value.type:
            continue
        (function,) = expr.replace([value], {source: x})
        if len(expr.walk([function])) > _MOST_PARTS:
            continue
        for name, template in ACTIVATIONS.items():
            if (is_float(type) or name == "relu") and same_function(function, template(x), type):
                return name, source
    return None
