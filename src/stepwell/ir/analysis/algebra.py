"""Decide whether two expressions are one function of the real numbers, however each orders and rounds its steps."""

import math
from typing import TypeAlias

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Const, Expr

_Sum: TypeAlias = dict[tuple[int, ...], float]  # products of numbered atoms, and their coefficients
_MOST_DEGREE = 6  # past this a product is an atom, which bounds the work
_ODD = ("math.erf", "math.tanh")
_SYMMETRIC = ("arith.maximumf", "arith.minimumf", "arith.maxsi", "arith.minsi")


def same_function(a: Expr, b: Expr, type: str) -> bool:
    """Whether two expressions are the same function, for a result of `type`.

    Roundings to that type or to a wider one are ignored, those of constants too.
    """
    algebra = _Algebra(type)
    return algebra.same(algebra.expand(a), algebra.expand(b))


class _Algebra:
    def __init__(self, type: str) -> None:
        self._exact = {type, "f32", "f64"} if expr.bit_width(type) <= 32 else {type}
        self._tolerance = {"bf16": 2**-7, "f16": 2**-10, "f32": 2**-22, "f64": 2**-51}.get(type, 0)
        self._atoms: list[tuple[object, list[_Sum]]] = []

    def same(self, a: _Sum, b: _Sum) -> bool:
        return a.keys() == b.keys() and all(math.isclose(a[key], b[key], rel_tol=self._tolerance) for key in a)

    def expand(self, root: Expr) -> _Sum:
        sums: dict[Expr, _Sum] = {}
        for part in expr.walk([root]):
            sums[part] = self._of(part, [sums[arg] for arg in part.args])
        return sums[root]

    def _atom(self, name: object, *args: _Sum) -> _Sum:
        for number, (other, other_operands) in enumerate(self._atoms):
            orders = (args, args[::-1]) if name in _SYMMETRIC else (args,)
            if other == name and any(all(map(self.same, order, other_operands)) for order in orders):
                return {(number,): 1}
        self._atoms.append((name, list(args)))
        return {(len(self._atoms) - 1,): 1}

    def _of(self, part: Expr, args: list[_Sum]) -> _Sum:
        if isinstance(part, Const):
            return _added({(): part.value})
        name = part.name if isinstance(part, Apply) else ""
        if name == "arith.extf" or (name == "arith.truncf" and part.type in self._exact):
            return args[0]
        if name in ("arith.addf", "arith.subf"):
            return _added(args[0], _scaled(args[1], 1 if name == "arith.addf" else -1))
        if name == "arith.negf":
            return _scaled(args[0], -1)
        if name == "arith.mulf":
            return self._product(*args)
        if name == "arith.divf":
            is_number = args[1].keys() == {()}
            return self._product(args[0], {(): 1 / args[1][()]} if is_number else self._atom("reciprocal", args[1]))
        if name in ("math.powf", "math.fpowi") and args[1] == {(): 3}:
            return self._product(args[0], self._product(args[0], args[0]))
        if name == "math.erfc":
            return _added({(): 1}, _scaled(self._odd("math.erf", args[0]), -1))
        if name == "arith.select" and _is_maximum(*part.args):
            return self._atom("arith.maximumf", *args[1:])
        if name in _ODD:
            return self._odd(name, args[0])
        return self._atom(name, *args) if name in ("math.exp", *_SYMMETRIC) else self._atom(part)

    def _odd(self, name: str, arg: _Sum) -> _Sum:
        sign = math.copysign(1, arg[min(arg)]) if arg else 1
        return _scaled(self._atom(name, _scaled(arg, sign)), sign)

    def _product(self, a: _Sum, b: _Sum) -> _Sum:
        if max(map(len, a), default=0) + max(map(len, b), default=0) > _MOST_DEGREE:
            return self._atom("product", a, b)
        return _added(*({tuple(sorted(x + y)): a[x] * b[y]} for x in a for y in b))


def _is_maximum(condition: Expr, bound: Expr, value: Expr) -> bool:
    """Whether a select is `bound if value < bound else value`, which keeps a NaN as the maximum does."""
    is_less = isinstance(condition, Apply) and condition.name == "arith.cmpf" and expr.relation_of(condition)[0] == "lt"
    return is_less and isinstance(bound, Const) and condition.args == (value, bound)


def _scaled(terms: _Sum, factor: float) -> _Sum:
    return {key: value * factor for key, value in terms.items()}


def _added(*sums: _Sum) -> _Sum:
    total: _Sum = {}
    for terms in sums:
        for key, value in terms.items():
            total[key] = total.get(key, 0) + value
    return {key: value for key, value in total.items() if value}
