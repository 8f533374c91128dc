"""Work out small tensors at compile time, as numbers or as expressions of the symbols.

A model that computes its shapes with ordinary operators then needs no second, symbolic, version of each operator.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from stepwell.ir import expr, poly
from stepwell.ir.expr import Accumulator, Apply, Const, Expr, Index, Load, Tensor
from stepwell.ir.function import Generic
from stepwell.ir.poly import Poly, Size

Known: TypeAlias = Size | float  # an integer is signed, whatever its dtype, and a boolean is 0 or 1
MOST_ITERATIONS = 1024  # shapes, pads and axes are far shorter, and this is interpreted


class _UnknownError(Exception):
    pass


class Evaluator:
    def __init__(self) -> None:
        self.tables: dict[Tensor, Any] = {}  # constants, as flat NumPy arrays
        self._producers: dict[Tensor, Generic] = {}
        self._values: dict[Tensor, list[Known] | None] = {}

    def note(self, node: Generic) -> None:
        count = poly.product(node.sizes)
        if isinstance(count, int) and count <= MOST_ITERATIONS and all(map(self._may_know, node.inputs)):
            self._producers.update(dict.fromkeys(node.results, node))

    def _may_know(self, tensor: Tensor) -> bool:
        return tensor in self._producers or tensor in self.tables

    def values(self, tensor: Tensor) -> list[Known] | None:
        """The elements in row-major order, or None if they depend on an input or cannot be worked out."""
        if tensor in self.tables:
            return [self._element(tensor, offset) for offset in range(len(self.tables[tensor]))]
        pending = [tensor] if tensor in self._producers else []
        while pending:  # not by recursion: a chain may be long
            node = self._producers[pending[-1]]
            missing = [source for source in node.inputs if source in self._producers and source not in self._values]
            if not missing and pending.pop() not in self._values:
                self._values.update(zip(node.results, self._run(node)))
            pending += missing
        return self._values.get(tensor)

    def _run(self, node: Generic) -> list[list[Known]] | list[None]:
        results: list[list[Known]] = [[] for _ in node.results]
        ranges = [range(poly.estimate(size)) for size in node.sizes]
        try:
            for index in itertools.product(*ranges[: node.parallel]):
                totals = self._at(node.init or node.body, index, [])
                for position in itertools.product(*ranges[node.parallel :]) if node.init else ():
                    totals = self._at(node.body, index + position, totals)
                for result, total in zip(results, totals):
                    result.append(total)
        except _UnknownError:
            return [None] * len(results)
        return results

    def _at(self, roots: tuple[Expr, ...], index: tuple[int, ...], totals: list[Known]) -> list[Known]:
        loops, found = poly.bind_loops(index), dict[Expr, Any]()
        for part in expr.walk(roots):
            arguments = [found[argument] for argument in part.args]
            if isinstance(part, Const):
                found[part] = _fit(part.value, part.type)
            elif isinstance(part, Accumulator):
                found[part] = totals[part.number]
            elif isinstance(part, Index):
                found[part] = poly.substitute(part.value, loops)
            elif isinstance(part, Load):
                found[part] = self._load(part, loops | {poly.operand(n): value for n, value in enumerate(arguments)})
            else:
                assert isinstance(part, Apply)
                found[part] = _fit(_apply(part, arguments), part.type)
        return [found[root] for root in roots]

    def _load(self, load: Load, binding: poly.Binding) -> Known:
        index = [poly.substitute(position, binding) for position in load.index]
        offset = poly.linearize(index, load.shape)
        if not isinstance(offset, int):
            raise _UnknownError
        if all(poly.at_most(0, i) and poly.at_most(i + 1, size) for i, size in zip(index, load.shape)):
            return self._element(load.tensor, offset)
        if not load.padding or not isinstance(load.padding.fill, Const):
            raise _UnknownError
        return load.padding.fill.value

    def _element(self, tensor: Tensor, offset: int) -> Known:
        if tensor in self.tables:
            return _fit(self.tables[tensor][offset].item(), tensor.type)
        if (values := self._values[tensor]) is None:
            raise _UnknownError
        return values[offset]


def _fit(value: Any, type: str) -> Known:
    """Round or wrap a number as its type would. An expression of sizes is taken to fit in 32 bits."""
    if isinstance(value, Poly):
        if expr.is_float(type) or (expr.bit_width(type) < 32 and not (type == "i1" and poly.interval(value) == (0, 1))):
            raise _UnknownError
        return value
    if type == "bf16":
        raise _UnknownError
    if expr.is_float(type):
        with np.errstate(over="ignore"):
            return float(np.dtype(f"float{expr.bit_width(type)}").type(value))
    wrapped = expr.const(value, "i64" if type == "index" else type)
    assert isinstance(wrapped, Const)
    return wrapped.value


def _truncated(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if not (poly.at_most(0, a) and poly.at_most(1, b)):
        raise _UnknownError
    return a // b


def _bitwise(function: Callable[[int, int], int], on_flags: Callable[[Size, Size], Size]) -> Callable[..., Size]:
    def apply(a: Size, b: Size) -> Size:
        if isinstance(a, int) and isinstance(b, int):
            return function(a, b)
        if not all(poly.at_most(0, x) and poly.at_most(x, 1) for x in (a, b)):
            raise _UnknownError
        return on_flags(a, b)

    return apply


def _less(a: Size, b: Size) -> Size:
    return poly.minimum(poly.maximum(b - a, 0), 1)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("index_cast", "extsi", "extui", "trunci", "extf", "truncf", "sitofp", "uitofp"), lambda a: a),
    **dict.fromkeys(("addi", "addf"), operator.add),
    **dict.fromkeys(("subi", "subf"), operator.sub),
    **dict.fromkeys(("muli", "mulf"), operator.mul),
    **dict.fromkeys(("divsi", "divui"), _truncated),
    **dict.fromkeys(("remsi", "remui"), lambda a, b: a - _truncated(a, b) * b),
    **dict.fromkeys(("minsi", "minui"), poly.minimum),
    **dict.fromkeys(("maxsi", "maxui"), poly.maximum),
    "andi": _bitwise(operator.and_, poly.minimum),
    "ori": _bitwise(operator.or_, poly.maximum),
    "xori": _bitwise(operator.xor, lambda a, b: poly.maximum(a, b) - poly.minimum(a, b)),
    "select": lambda flag, a, b: (a if flag else b) if isinstance(flag, int) else b + flag * (a - b),
    "absi": lambda a: poly.maximum(a, -a),
    "divf": operator.truediv,
    "negf": operator.neg,
    "absf": abs,
    "fptosi": int,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "roundeven": round,
    "sqrt": math.sqrt,
    "minimumf": np.minimum,
    "maximumf": np.maximum,
}


def _apply(part: Apply, arguments: list[Any]) -> Any:
    name = part.name.partition(".")[2]
    relation, unsigned = (
        expr.relation_of(part) if name in ("cmpi", "cmpf") else ("", name.endswith("ui") or name == "uitofp")
    )
    if unsigned:
        if not all(isinstance(a, int) or poly.at_most(0, a) for a in arguments):
            raise _UnknownError
        arguments = [a % 2 ** expr.bit_width(part.args[0].type) if isinstance(a, int) else a for a in arguments]
    if relation and name == "cmpi":
        below, above = _less(*arguments), _less(*arguments[::-1])
        different = below + above
        return {"lt": below, "gt": above, "ge": 1 - below, "le": 1 - above, "ne": different, "eq": 1 - different}[
            relation
        ]
    try:
        result = getattr(operator, relation)(*arguments) if relation else _OPERATIONS[name](*arguments)
    except (KeyError, ArithmeticError, ValueError):
        raise _UnknownError from None
    # Rounding gives an integer, which has lost the sign of a zero.
    return math.copysign(result, arguments[0]) if name in ("floor", "ceil", "trunc", "roundeven") else result
