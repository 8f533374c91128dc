"""Reductions along axes, which may be given when the program runs."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, apply, compare, is_float, select
from stepwell.ir.loops.poly import Shape, Size
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.constants import known, resolve
from stepwell.to_linalg.builder.op import Array, scalar, with_item, word
from stepwell.to_linalg.onnx.arguments import by_axis, checked_axes, listed
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.ops.reductions import Reduction, best_with_position


@dataclass(frozen=True)
class _Measured(Reduction):
    """A reduction along axes that are known only when the program runs.

    Each dimension has a kept loop and a reduced one. Whichever does not apply runs once.
    """

    outer: Shape
    inner: Shape

    @property
    def kept(self) -> Shape:
        return self.outer

    @property
    def window(self) -> Shape:
        return self.inner

    def merge(self, index: Shape, position: Shape) -> Shape:
        return tuple(map(operator.add, index, position))


def _measured(op: Node, x: Array, axes: Array, keepdims: int) -> tuple[Reduction, Shape]:
    chosen = checked_axes(op, listed(op, axes, "axes"), x.rank)
    outer = by_axis(chosen, [1] * len(chosen), x.shape)
    flags = by_axis(chosen, [1] * len(chosen), [0] * x.rank)
    inner = [select(compare("eq", flag, 1), word(size), 1) for flag, size in zip(flags, x.shape)]
    # Each dimension that stays moves down past those that go.
    places = [select(compare("eq", flag, 1), -1, dim - sum(flags[:dim], word(0))) for dim, flag in enumerate(flags)]
    remaining = [] if keepdims else by_axis(places, x.shape, [0] * (x.rank - len(chosen)))
    symbols = resolve(op, [*outer, *inner, *remaining])
    reduction = _Measured(op, x.shape, tuple(range(x.rank)), symbols[: x.rank], symbols[x.rank : 2 * x.rank])
    return reduction, reduction.kept if keepdims else symbols[2 * x.rank :]


def along(op: Node, x: Array, axes: Sequence[int], keepdims: int = 1) -> tuple[Reduction, Shape]:
    """The reduction of an array along some axes, and the shape of its result."""
    reduction = Reduction(op, x.shape, tuple(sorted({op.axis(axis, x.rank) for axis in axes})[: x.rank]))
    return reduction, tuple(size for dim, size in enumerate(reduction.kept) if keepdims or dim not in reduction.dims)


_Method: TypeAlias = Callable[[Reduction, Array], Array]


def _register(name: str, method: _Method) -> None:
    @lowers(f"Reduce{name}")
    def lower(
        op: Node,
        x: Array,
        given: Array | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Array:
        values = known(op, given) if given and poly.product(given.shape) != 0 else axes
        if values is not None and all(isinstance(axis, int) for axis in values):
            reduction, shape = along(op, x, values or range(0 if noop_with_empty_axes else x.rank), keepdims)
        else:
            assert given
            reduction, shape = _measured(op, x, given, keepdims)
        return op.giving((shape, x.dtype)).finish(method(reduction, x))


def _plain(kind: str, term: Callable[[Expr], Expr] = lambda value: value) -> _Method:
    def method(reduction: Reduction, x: Array) -> Array:
        dtype = dtypes.widened(x.dtype)
        return reduction.apply(kind, dtype, lambda index: term(x.at(index, dtype)))

    return method


def _real(x: Array) -> str:
    return dtypes.widened(x.dtype) if is_float(x.dtype) else "f64"


def _of_sum(function: str, term: Callable[[Expr], Expr]) -> _Method:
    def method(reduction: Reduction, x: Array) -> Array:
        total = reduction.apply("sum", _real(x), lambda index: term(x.at(index, _real(x))))
        return reduction.then(total, functools.partial(apply, function))

    return method


def _mean(reduction: Reduction, x: Array) -> Array:
    if is_float(x.dtype):
        return reduction.mean(_real(x), lambda index: x.at(index, _real(x)))
    total = reduction.apply("sum", "i64", lambda index: x.at(index, "i64"))
    count = scalar(poly.maximum(poly.product(reduction.window), 1), "i64")
    return reduction.then(total, lambda v: apply("arith.divui" if x.dtype == "u64" else "arith.divsi", v, count))


def _log_sum_exp(reduction: Reduction, x: Array) -> Array:
    op, dtype = reduction.op, _real(x)
    peak = reduction.apply("max", dtype, lambda index: x.at(index, dtype))
    shift = reduction.then(peak, lambda value: select(compare("lt", abs(value), math.inf), value, 0))

    def term(index: Shape, position: Shape) -> Expr:
        return apply("math.exp", x.at(reduction.merge(index, position), dtype) - shift.at(index))

    total = op.reduce("sum", reduction.kept, reduction.window, dtype, term)
    return op.map(total.shape, lambda index: apply("math.log", total.at(index)) + shift.at(index))


for _name in ("Sum", "Prod", "Max", "Min"):
    _register(_name, _plain(_name.lower()))
_register("Mean", _mean)
_register("SumSquare", _plain("sum", lambda value: value * value))
_register(
    "L1", lambda reduction, x: (_plain("sum") if dtypes.is_unsigned(x.dtype) else _plain("sum", abs))(reduction, x)
)
_register("L2", _of_sum("math.sqrt", lambda value: value * value))
_register("LogSum", _of_sum("math.log", lambda value: value))
_register("LogSumExp", _log_sum_exp)


def position_of(
    kind: str, op: Node, x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    """The position of the "max" or the "min" along an axis."""
    if not x.rank:
        raise op.invalid("has an input of rank 0")
    reduction, shape = along(op, x, [axis], keepdims)
    (dim,), (length,), dtype = reduction.dims, reduction.window, dtypes.widened(x.dtype)
    op.require(expr.before(0, length) | expr.equal(poly.product(shape), 0))

    def candidate(index: Shape, position: Shape) -> tuple[Expr, Size]:
        return x.at(
            with_item(index, dim, length - 1 - position[0] if select_last_index else position[0]), dtype
        ), position[0]

    _, steps = best_with_position(op, kind, reduction.kept, reduction.window, dtype, candidate)
    return (reduction.then(steps, lambda n: scalar(length - 1, "i64") - n) if select_last_index else steps).reshape(
        shape
    )


lowers("ArgMax")(functools.partial(position_of, "max"))
lowers("ArgMin")(functools.partial(position_of, "min"))
