"""Shorten what follows a product of integers, so that it takes no longer than the product.

round(((sums * a[n]) + b[n]) / s) + z, clamped, as a byte        low byte of (clamp(fma(sums, A[n], B[n])) + ROUNDER)

Scales, biases and divisors that follow one another are combined once, in `prepare`. That moves a result only by its
rounding, so a code changes only where it was all but halfway between two.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from stepwell.graph.narrow.steps import ROUNDER, ROUNDER_BITS, bits_of
from stepwell.graph.shared_nodes import SharedNodes, element_of
from stepwell.ir.analysis.ranges import integer_range
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply, Const, Expr, Load, Tensor, apply, compare, const, is_op, select
from stepwell.ir.loops.function import Function, Generic

_ZERO, _ONE = const(0, "f32"), const(1, "f32")
_FOLDED = {"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide}
_MOST_CODE = 2**16  # `ROUNDER` serves far larger ones


def fold_scales(function: Function, may_fold_floats: bool) -> None:
    """Without `may_fold_floats`, only an operation that ends in codes again is changed."""
    weight_only = function.weight_only()
    sums = {
        node.results[0]
        for node in function.nodes
        if isinstance(node, Generic)
        and node.is_reduction
        and _is_integer_sum(node)
        and node.results[0] not in weight_only
    }
    new = SharedNodes()
    for node in function.nodes:
        is_epilogue = isinstance(node, Generic) and not node.is_reduction and not sums.isdisjoint(node.inputs)
        if (
            isinstance(node, Generic)
            and is_epilogue
            and (may_fold_floats or any(map(_Rounding.of, expr.walk(node.body))))
        ):
            new.location, folder = node.location, _Folder(node, weight_only, new)
            node = replace(node, body=tuple(map(folder.folded, expr.rewrite(node.body, _with_constants_folded))))
        new.nodes.append(node)
    function.nodes = new.nodes
    function.drop_dead_nodes()


def _is_integer_sum(node: Generic) -> bool:
    return is_op(node.body[0], "arith.addi") and node.body[0].type == "i32"


def _with_constants_folded(value: Expr) -> Expr:
    name = value.name.removeprefix("arith.") if isinstance(value, Apply) else ""
    numbers = [arg.value for arg in value.args if isinstance(arg, Const)]
    if name in ("addi", "subi") and value.args[1] is value.like(0):
        return value.args[0]
    if not numbers or len(numbers) < len(value.args):
        return value
    if name in ("extui", "uitofp"):
        return const(numbers[0] % 2 ** expr.bit_width(value.args[0].type), value.type)
    if name in ("extsi", "sitofp") and value.args[0].type != "i1":
        return const(numbers[0], value.type)
    if name in _FOLDED and value.type == "f32":
        with np.errstate(all="ignore"):
            return const(float(_FOLDED[name](np.float32(numbers[0]), np.float32(numbers[1]))), "f32")
    return value


def _combined(name: str, a: Expr, b: Expr) -> Expr:
    if a is _ZERO and name != "subf":
        return b if name == "addf" else a
    if (b is _ZERO and name in ("addf", "subf")) or (b is _ONE and name in ("mulf", "divf")):
        return a
    return b if a is _ONE and name == "mulf" else _with_constants_folded(apply(f"arith.{name}", a, b))


@dataclass(frozen=True)
class _Rounding:
    """`fptosi(clamp(roundeven(steps) + zero, low, high))`, in which a NaN becomes `low`."""

    steps: Expr
    zero: int
    low: int
    high: int

    @staticmethod
    def of(value: Expr) -> "_Rounding | None":
        if not is_op(value, "arith.fptosi") or (value.type, value.args[0].type) != ("i32", "f32"):
            return None
        inner, numbers = expr.rewrite(value.args, _with_constants_folded)[0], []
        for relation in ("lt", "gt"):
            if not is_op(inner, "arith.select") or inner.args[0] is not compare(relation, inner.args[1], inner.args[2]):
                return None
            inner, limit = inner.args[1:]
            numbers.append(limit)
        inner, zero = inner.args if is_op(inner, "arith.addf") else (inner, _ZERO)
        whole = [
            int(e.value)
            for e in (zero, *numbers[::-1])
            if isinstance(e, Const) and e.value in range(-_MOST_CODE, _MOST_CODE)
        ]
        return _Rounding(inner.args[0], *whole) if is_op(inner, "math.roundeven") and len(whole) == 3 else None


@dataclass(frozen=True)
class _Sum:
    """A sum of values, each times a factor, and of an offset. The factors and the offset are known in `prepare`."""

    terms: dict[Expr, Expr] = field(default_factory=dict)
    offset: Expr = _ZERO

    def scaled(self, name: str, by: Expr) -> "_Sum":
        terms = {value: _combined(name, factor, by) for value, factor in self.terms.items()}
        return _Sum(terms, _combined(name, self.offset, by))

    def joined(self, name: str, other: "_Sum") -> "_Sum":
        changed = {
            value: _combined(name, self.terms.get(value, _ZERO), factor) for value, factor in other.terms.items()
        }
        return _Sum(self.terms | changed, _combined(name, self.offset, other.offset))


class _Folder:
    def __init__(self, node: Generic, weight_only: set[Tensor], new: SharedNodes) -> None:
        self._node, self._weight_only, self._new = node, weight_only, new
        self._known: dict[Expr, Expr] = {}

    def folded(self, value: Expr) -> Expr:
        if value not in self._known:
            if rounding := _Rounding.of(value):
                self._known[value] = bits_of(self._rounded(rounding)) + (rounding.zero - ROUNDER_BITS)
            else:
                self._known[value] = self._written(self._sum(value)) if value.type == "f32" else self._inside(value)
        return self._known[value]

    def _inside(self, value: Expr) -> Expr:
        if not isinstance(value, Apply):
            return value
        return apply(value.name, *map(self.folded, value.args), type=value.type, attributes=value.attributes)

    def _rounded(self, rounding: _Rounding) -> Expr:
        """A float whose low bits are the code less its zero point."""
        steps, low, high = self.folded(rounding.steps), rounding.low - rounding.zero, rounding.high - rounding.zero
        steps = select(compare("gt", steps, low), steps, low)
        return select(compare("lt", steps, high), steps, high) + ROUNDER

    def _is_fixed(self, value: Expr) -> bool:
        """Whether a value follows from constants, and from weights that lie along one loop."""
        sizes = [self._node.sizes[loop.number] for loop in value.loops]
        reads_weights = all(load.tensor in self._weight_only and not load.padding for load in expr.loads([value]))
        symbols = (poly.variables(index) - value.loops for part in expr.walk([value]) for index in part.indices)
        return reads_weights and len(sizes) <= 1 and all(isinstance(size, int) for size in sizes) and not any(symbols)

    def _sum(self, value: Expr) -> _Sum:
        if self._is_fixed(value):
            return _Sum(offset=value)
        name = value.name.removeprefix("arith.") if isinstance(value, Apply) else ""
        if name in ("addf", "subf"):
            return self._sum(value.args[0]).joined(name, self._sum(value.args[1]))
        if name in ("mulf", "divf") and self._is_fixed(value.args[1]):
            return self._sum(value.args[0]).scaled(name, value.args[1])
        if name == "mulf" and self._is_fixed(value.args[0]):
            return self._sum(value.args[1]).scaled(name, value.args[0])
        return (self._dequantized(value.args[0]) if name == "sitofp" else None) or _Sum({self._inside(value): _ONE})

    def _dequantized(self, steps: Expr) -> _Sum | None:
        """A byte less its zero point, as a float. A byte that was only just rounded never becomes an integer."""
        byte, zero = steps.args if is_op(steps, "arith.subi") else (steps, steps.like(0))
        if (
            not isinstance(zero, Const)
            or not (is_op(byte, "arith.extui") or is_op(byte, "arith.extsi"))
            or byte.args[0].type != "i8"
        ):
            return None
        rounding, (low, high) = (
            is_op(byte.args[0], "arith.trunci") and _Rounding.of(byte.args[0].args[0]),
            integer_range(byte),
        )
        if rounding and low <= rounding.low and rounding.high <= high:
            return _Sum({self._rounded(rounding) - ROUNDER: _ONE}, const(rounding.zero - zero.value, "f32"))
        return _Sum({apply("arith.sitofp", self.folded(byte), type="f32"): _ONE}, const(0 - zero.value, "f32"))

    def _written(self, total: _Sum) -> Expr:
        result = self._prepared(total.offset)
        for value, factor in total.terms.items():
            if result is _ZERO or factor is _ONE:
                result = _combined("addf", result, value * self._prepared(factor))
            else:
                result = apply("math.fma", value, self._prepared(factor), result)
        return result

    def _prepared(self, value: Expr) -> Expr:
        """A value that is computed from weights, as a load of an operation of its own, which can move to `prepare`."""
        loops = sorted(value.loops)
        if isinstance(value, Load) or not expr.loads([value]) or len(loops) > 1:
            return value
        (moved,) = expr.substitute([value], dict(zip(loops, poly.counters(len(loops)))))
        return element_of(
            self._new.map([self._node.sizes[loop.number] for loop in loops], moved), [loop.poly for loop in loops]
        )
