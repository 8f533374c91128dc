"""Work out small tensors at compile time, as numbers or as expressions of the symbols.

A model that computes its shapes with ordinary operators then needs no second, symbolic, version of each operator.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Const, Expr, Index, Load, Tensor
from stepwell.ir.loops.function import Generic
from stepwell.ir.loops.poly import Atom, Poly, Size

Known: TypeAlias = Size | float  # an integer is signed, whatever its dtype, and a boolean is 0 or 1
MOST_ITERATIONS = 1024  # shapes, pads and axes are far shorter, and this is interpreted
MOST_FACTOR = 2**50  # the largest factor in an expression of sizes, which must not overflow
MOST_PARTIAL = 32  # a tensor this short is worked out even if some of its elements depend on data


class _UnknownError(Exception):
    pass


class Evaluator:
    """Interprets the operations on small tensors, to learn their elements at compile time.

    An i32 or i64 that depends on data is a variable here, so `(i + 1) - i` is known. Other unknowns are None.
    """

    def __init__(self) -> None:
        self.tables: dict[Tensor, Any] = {}  # constants, as flat NumPy arrays
        self._producers: dict[Tensor, Generic] = {}
        self._values: dict[Tensor, list[Known | None]] = {}
        self._scalars: dict[Expr, Any] = {}
        self._variables: dict[tuple[Tensor, int], Size] = {}

    def note(self, node: Generic) -> None:
        count = poly.product(node.sizes)
        if isinstance(count, int) and count <= MOST_ITERATIONS and all(isinstance(s, int) for s in node.sizes):
            self._producers.update(dict.fromkeys(node.results, node))

    def values(self, tensor: Tensor) -> list[Known] | None:
        """The elements in row-major order, or None if any depends on an input or cannot be worked out."""
        if tensor not in self.tables and tensor not in self._producers:
            return None
        self._prepare([tensor])
        elements = [self._element(tensor, offset) for offset in range(poly.estimate(tensor.count))]
        known = [value for value in elements if value is not None and _is_known(value)]
        return known if len(known) == len(elements) else None

    def scalars(self, roots: Sequence[Expr]) -> list[Known | None]:
        """The values of expressions that are in no loop."""
        parts = [part for part in expr.walk(roots) if part not in self._scalars]
        self._prepare([part.tensor for part in parts if isinstance(part, Load)])
        return [value if _is_known(value) else None for value in self._at(parts, roots, (), [], self._scalars)]

    def _prepare(self, tensors: Sequence[Tensor]) -> None:
        def missing(among: Sequence[Tensor]) -> list[Tensor]:
            return [tensor for tensor in among if tensor in self._producers and tensor not in self._values]

        pending = missing(tensors)
        while pending:  # not by recursion: a chain may be long
            node = self._producers[pending[-1]]
            sources = missing(node.inputs)
            if not sources and pending.pop() not in self._values:
                self._values.update(zip(node.results, self._run(node)))
            pending += sources

    def _run(self, node: Generic) -> list[list[Known | None]]:
        results: list[list[Known | None]] = [[] for _ in node.results]
        ranges = [range(poly.estimate(size)) for size in node.sizes]
        is_long = math.prod(map(len, ranges)) > MOST_PARTIAL
        first, step = expr.walk(node.init or node.body), expr.walk(node.body)
        for index in itertools.product(*ranges[: node.parallel]):
            totals = self._at(first, node.init or node.body, index, [], {})
            for position in itertools.product(*ranges[node.parallel :]) if node.init else ():
                totals = self._at(step, node.body, index + position, totals, {})
                if is_long and not all(map(_is_known, totals)):
                    break
            if is_long and not all(map(_is_known, totals)):
                break
            for result, total in zip(results, totals):
                result.append(total)
        return results

    def _at(
        self,
        parts: Sequence[Expr],
        roots: Sequence[Expr],
        index: tuple[int, ...],
        totals: list[Known | None],
        computed: dict[Expr, Any],
    ) -> list[Known | None]:
        loops = poly.bind_loops(index)
        for part in parts:
            arguments = [computed[argument] for argument in part.args]
            try:
                if isinstance(part, Const):
                    computed[part] = _fit(part.value, part.type)
                elif isinstance(part, Accumulator):
                    computed[part] = totals[part.number]
                elif isinstance(part, Index):
                    computed[part] = poly.substitute(part.value, loops)
                elif isinstance(part, Load):
                    computed[part] = self._load(part, loops, arguments)
                else:
                    assert isinstance(part, Apply)
                    is_whole = all(map(_is_known, arguments))
                    computed[part] = _fit((_apply if is_whole else _apply_partly)(part, arguments), part.type)
            except _UnknownError:
                computed[part] = None
        return [computed[root] for root in roots]

    def _load(self, load: Load, loops: dict[Atom, Size], arguments: list[Any]) -> Known | None:
        if not all(map(_is_known, arguments)):
            return None
        binding = loops | {poly.operand(number): value for number, value in enumerate(arguments)}
        index = [poly.substitute(position, binding) for position in load.index]
        if all(poly.at_most(0, i) and poly.at_most(i + 1, size) for i, size in zip(index, load.shape)):
            offset = poly.linearize(index, load.shape)
            return self._element(load.tensor, offset) if isinstance(offset, int) else None
        outside = any(poly.at_most(index[d], -1) or poly.at_most(load.shape[d], index[d]) for d in load.padded_dims)
        fill = load.padding.fill if load.padding and outside else None
        return _fit(fill.value, load.type) if isinstance(fill, Const) else None

    def _element(self, tensor: Tensor, offset: int) -> Known | None:
        if tensor in self.tables and tensor.type != "bf16" and offset < len(self.tables[tensor]):
            return _fit(self.tables[tensor][offset].item(), tensor.type)
        values = self._values.get(tensor, ())
        value = values[offset] if offset < len(values) else None
        if value is None and tensor.type in ("i32", "i64"):
            variable = Atom.make(f"v{len(self._variables)}", "data", low=-math.inf)
            return self._variables.setdefault((tensor, offset), variable.poly)
        return value


def _is_known(value: Known | None) -> bool:
    if isinstance(value, Poly):
        return all(atom.kind != "data" for atom in poly.variables(value))
    return value is not None


def _apply_partly(part: Apply, arguments: list[Any]) -> Any:
    """Apply an operation to operands of which some are unknown. The result holds even if a sum wraps around."""
    name = part.name.partition(".")[2]
    result = None
    if name == "select" and isinstance(arguments[0], int):
        result = arguments[1 if arguments[0] else 2]
    elif name in ("addi", "subi") and part.type in ("i32", "i64") and None not in arguments:
        result = _OPERATIONS[name](*arguments)
    elif name in ("andi", "ori") and part.type == "i1" and (name == "ori") in arguments:
        result = int(name == "ori")
    if result is None:
        raise _UnknownError
    return result


def _fit(value: Any, type: str) -> Known:
    """Round or wrap a number as its type would. An expression of sizes is taken to fit in 32 bits."""
    if isinstance(value, Poly):
        if max(map(abs, value.terms.values())) > MOST_FACTOR:
            raise _UnknownError
        is_flag = type == "i1" and poly.at_most(0, value) and poly.at_most(value, 1)
        if expr.is_float(type) or (expr.bit_width(type) < 32 and not is_flag):
            raise _UnknownError
        return value
    if type == "bf16":
        raise _UnknownError
    if expr.is_float(type):
        with np.errstate(over="ignore"):
            return float(np.dtype(f"float{expr.bit_width(type)}").type(value))
    half = 1 << (expr.bit_width(type) - 1)
    return int(value) & 1 if type == "i1" else (int(value) + half) % (2 * half) - half


def _truncated(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if not (poly.at_most(0, a) and poly.at_most(1, b)):
        raise _UnknownError
    return a // b


def _floored(a: Size, b: Size) -> Size:
    if not (poly.at_most(1, b) or (isinstance(a, int) and isinstance(b, int))):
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


def _select(flag: Size, a: Any, b: Any) -> Any:
    if isinstance(flag, int):
        return a if flag else b
    if isinstance(a, float):
        raise _UnknownError
    return b + flag * (a - b)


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
    "select": _select,
    "floordivsi": _floored,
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
    if name in ("extsi", "sitofp", "index_cast") and part.args[0].type == "i1":
        arguments = [-arguments[0]]
    if unsigned:
        if not all(isinstance(a, int) or poly.at_most(0, a) for a in arguments):
            raise _UnknownError
        arguments = [a % 2 ** expr.bit_width(part.args[0].type) if isinstance(a, int) else a for a in arguments]
    if name[:3] in ("cmp", "min", "max") and any(isinstance(a, int) and abs(a) > MOST_FACTOR for a in arguments):
        # Such a number, which often stands for "up to the end", is beyond every size.
        ranks = [0 if isinstance(a, Poly) else a for a in arguments]
        if not relation:
            return arguments[ranks.index((min if name[:3] == "min" else max)(ranks))]
        arguments = ranks
    if relation and any(isinstance(a, Poly) for a in arguments):
        below, above = _less(*arguments), _less(*arguments[::-1])
        different = poly.minimum(poly.maximum(arguments[0] - arguments[1], arguments[1] - arguments[0]), 1)
        return {"lt": below, "gt": above, "ge": 1 - below, "le": 1 - above, "ne": different, "eq": 1 - different}[
            relation
        ]
    try:
        result = getattr(operator, relation)(*arguments) if relation else _OPERATIONS[name](*arguments)
    except (KeyError, ArithmeticError, ValueError):
        raise _UnknownError from None
    # Rounding gives an integer, which has lost the sign of a zero.
    return math.copysign(result, arguments[0]) if name in ("floor", "ceil", "trunc", "roundeven") else result
