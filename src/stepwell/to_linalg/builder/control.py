"""Branches, loops, and sizes that depend on data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Tensor, compare, select
from stepwell.ir.loops.function import IF, MEASURE, WHILE, Function, Opaque, elementwise
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.to_linalg.builder.op import Array, Op, Scalar, scalar

Body: TypeAlias = Callable[..., Sequence[Array]]  # called with an `Op` for its own scope, then its arguments


def measure(op: Op, values: Sequence[Expr], low: float = 0, high: float = math.inf) -> Shape:
    """New symbols for integers that are computed from data. The call fails if one is out of the bounds."""
    first = len(op.function.symbols)
    symbols = [poly.symbol(first + number, low, high) for number in range(len(values))]
    op.function.symbols += symbols
    _define(op, symbols, values)
    return tuple(symbol.poly for symbol in symbols)


def is_pending(op: Op, size: Size) -> bool:
    """Whether a size is a symbol that has no value yet."""
    symbol = poly.as_atom(size)
    return symbol is not None and op.scope.measured.get(symbol) is False


def bind(op: Op, value: Scalar, size: Size | None = None) -> Size:
    """Give a value to a pending symbol, or to a new one. Any other size is checked against the value."""
    if size is None:
        return measure(op, [value])[0] if isinstance(value, Expr) else cast(Size, value)
    symbol, number = poly.as_atom(size), scalar(value, "i64")
    if symbol and is_pending(op, size):
        _define(op, [symbol], [number])
    elif value != size:
        message = "a size that was computed from data is not the one that the model expects"
        op.check((), lambda _: compare("eq", number, scalar(size, "i64")), "RuntimeError", message)
    return size


def _define(op: Op, symbols: Sequence[Atom], values: Sequence[Expr]) -> None:
    if not symbols:
        return
    if op.scope.is_nested:
        raise op.unsupported("has a size that depends on data inside a branch or a loop")
    measured = op.map([len(values)], lambda index: pick(index[0], values))
    low, high = (int(min(max(bound, -(2**62)), 2**62)) for bound in (symbols[0].low, symbols[0].high))
    message = "a size that was computed from data is out of range"
    op.check(
        measured.shape,
        lambda i: compare("ge", measured.at(i), low) & compare("le", measured.at(i), high),
        "RuntimeError",
        message,
    )
    op.scope.check_requirements()
    op.function.nodes.append(
        Opaque(MEASURE, (measured.view,), sizes=tuple(s.poly for s in symbols), location=op.location)
    )
    op.scope.start = len(op.function.nodes)
    op.scope.measured.update(dict.fromkeys(symbols, True))


def pick(position: Size, values: Sequence[Expr]) -> Expr:
    """One of a few values, by an index."""
    chosen = values[-1]
    for number in reversed(range(len(values) - 1)):
        chosen = select(expr.before(position, number + 1), values[number], chosen)
    return chosen


def _region(op: Op, body: Body, like: Sequence[Array] = ()) -> tuple[Function, list[Array]]:
    arguments = [Array(Tensor(x.tensor.type, x.shape), x.shape, x.dtype) for x in like]
    scope = op.scope.nested([x.tensor for x in arguments])
    results = list(body(replace(op, scope=scope), *arguments))
    scope.check_requirements()
    scope.function.outputs = [x.view for x in results]
    return scope.function, results


def _append(
    op: Op, name: str, operands: Sequence[Array], regions: Sequence[Function], like: Sequence[Array]
) -> list[Array]:
    results = [Array(Tensor(x.tensor.type, x.shape), x.shape, x.dtype) for x in like]
    for region in regions:
        region.drop_dead_nodes()
    views, tensors = tuple(x.view for x in operands), tuple(x.tensor for x in results)
    op.function.nodes.append(Opaque(name, views, tensors, location=op.location, regions=tuple(regions)))
    return results


def branch(op: Op, flag: Array, then: Body, otherwise: Body, shapes: Sequence[Shape] = ()) -> list[Array]:
    """Run one of two bodies. A size in which they differ is bound to that in `shapes`, or else to a new symbol."""
    flag = _as_flag(op, flag)
    (first, firsts), (second, seconds) = _region(op, then), _region(op, otherwise)
    if [(x.rank, x.dtype) for x in firsts] != [(x.rank, x.dtype) for x in seconds]:
        raise op.unsupported("has branches that differ in the number, ranks or types of their results")

    def common(a: Size, b: Size, wanted: Size | None) -> Size:
        return bind(op, a if a == b else select(flag.at(()), scalar(a, "i64"), scalar(b, "i64")), wanted)

    for number, (a, b) in enumerate(zip(firsts, seconds)):
        shape = tuple(map(common, a.shape, b.shape, shapes[number] if shapes else [None] * a.rank))
        for region, x in ((first, a), (second, b)):
            if x.shape != shape:
                copy = elementwise(shape, x.at(poly.counters(x.rank)), op.location)
                region.nodes.append(copy)
                region.outputs[number] = Array(copy.results[0], shape, x.dtype).view
        firsts[number] = a.reshape(shape)
    return _append(op, IF, [flag], [first, second], firsts)


def loop(op: Op, start: Sequence[Array], test: Body, step: Body) -> list[Array]:
    """Apply `step` to some arrays for as long as `test` gives true for them."""
    (check, _), (body, stepped) = (
        _region(op, lambda inner, *state: [_as_flag(inner, *test(inner, *state))], start),
        _region(op, step, start),
    )
    if [(x.shape, x.dtype) for x in stepped] != [(x.shape, x.dtype) for x in start]:
        raise op.unsupported("changes the shape or the type of a value from one iteration to the next")
    body.is_loop_body = True
    return _append(op, WHILE, start, [check, body], start)


def _as_flag(op: Op, x: Array) -> Array:
    return op.map((), lambda _: x.reshape(()).at((), "i1"))
