"""Python's arithmetic on a call's sizes, as data: a number, `["size", n]`, or an operation's name and its operands."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from stepwell.errors import InputError

Formula: TypeAlias = int | float | Sequence[Any]
SIZE = "size"
_LARGEST = 2**62  # compiled sizes have 64 bits


def _chain(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


# Saved programs hold these names, so none may go or change its meaning.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _chain(getattr(operator, name)) for name in "add mul and_ or_ xor".split()},
    **{name: getattr(operator, name) for name in "floordiv truediv mod pow not_ eq ne lt le gt ge".split()},
    **{name: getattr(math, name) for name in "floor ceil trunc sqrt log2 sin cos tan sinh cosh tanh".split()},
    **{function.__name__: function for function in (math.asin, math.acos, math.atan, abs, min, max, round)},
    **{kind.__name__: kind for kind in (bool, int, float)},
}


def evaluate(formula: Formula, sizes: Sequence[int]) -> Any:
    if isinstance(formula, int | float):
        return formula
    name, *operands = formula
    if name == SIZE:
        return sizes[operands[0]]
    if name == "if":
        return evaluate(operands[1 if evaluate(operands[0], sizes) else 2], sizes)
    return OPERATIONS[name](*(evaluate(operand, sizes) for operand in operands))


@dataclass(frozen=True)
class ComputedSize:
    """A size that compiled code cannot work out exactly, such as `int(0.7 * n)`, and so takes as one more symbol."""

    text: str
    formula: Formula
    signed: bool

    def value(self, sizes: Sequence[int]) -> int:
        try:
            size: int = evaluate(self.formula, sizes)
            if not (-_LARGEST if self.signed else 0) <= size <= _LARGEST:
                raise OverflowError(f"{size} is out of range")
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"the size {self.text} cannot be computed for the sizes {tuple(sizes)}: {error}") from None
        return size


def extend(sizes: Sequence[int], computed: Sequence[ComputedSize]) -> tuple[int, ...]:
    return (*sizes, *(size.value(sizes) for size in computed))
