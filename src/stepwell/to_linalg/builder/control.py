"""Branches, loops, and sizes that depend on data."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, cast

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Tensor, compare, select
from stepwell.ir.loops.function import IF, MEASURE, WHILE, Function, Opaque, elementwise, measured_by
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
    measured = op.map([len(values)], lambda index: pick(index[0], values))
    low, high = (int(min(max(bound, -(2**62)), 2**62)) for bound in (symbols[0].low, symbols[0].high))
    message = "a size that was computed from data is out of range"
    op.check(
        measured.shape,
        lambda i: compare("ge", measured.at(i), low) & compare("le", measured.at(i), high),
        "RuntimeError",
        message,
    )
    _append_measuring(op, Opaque(MEASURE, (measured.view,), sizes=tuple(s.poly for s in symbols), location=op.location))
    op.scope.measured.update(dict.fromkeys(symbols, True))


def _append_measuring(op: Op, node: Opaque) -> None:
    """Append an operation that gives symbols their values. What is required from now on is checked after it."""
    op.scope.check_requirements()
    op.function.nodes.append(node)
    op.scope.start = len(op.function.nodes)


def pick(position: Size, values: Sequence[Expr]) -> Expr:
    """One of a few values, by an index."""
    chosen = values[-1]
    for number in reversed(range(len(values) - 1)):
        chosen = select(expr.before(position, number + 1), values[number], chosen)
    return chosen


def _region(op: Op, body: Body, like: Sequence[Array] = ()) -> tuple[Op, list[Array]]:
    """Lower a body in a scope of its own. Returns the operator in that scope, and the body's results."""
    arguments = [Array(Tensor(x.tensor.type, x.shape), x.shape, x.dtype) for x in like]
    inner = replace(op, scope=op.scope.nested([x.tensor for x in arguments]))
    return inner, list(body(inner, *arguments))


def _finished(inner: Op, results: Sequence[Array]) -> Function:
    inner.scope.check_requirements()
    inner.function.outputs = [x.view for x in results]
    inner.function.drop_dead_nodes()
    return inner.function


def _measured_in(inner: Op, size: Size) -> bool:
    """Whether a size has its value only once a region has run."""
    return any(not measured_by(node).isdisjoint(poly.variables(size)) for node in inner.function.nodes)


def trial(op: Op, body: Body, like: Sequence[Array]) -> list[Array]:
    """Lower a loop's body and drop the work, to learn about its results."""
    count = len(op.function.symbols)
    inner, results = _region(op, body, like)
    if any(_measured_in(inner, size) for x in results for size in x.shape):
        raise op.unsupported("gives a result whose shape depends on the data of an iteration")
    for symbol in op.function.symbols[count:]:
        del op.scope.measured[symbol]
    del op.function.symbols[count:]
    return results


def _append(
    op: Op, name: str, operands: Sequence[Array], regions: Sequence[Function], like: Sequence[Array]
) -> list[Array]:
    results = [Array(Tensor(x.tensor.type, x.shape), x.shape, x.dtype) for x in like]
    views, tensors = tuple(x.view for x in operands), tuple(x.tensor for x in results)
    node = Opaque(name, views, tensors, location=op.location, regions=tuple(regions))
    if measured_by(node):
        _append_measuring(op, node)
    else:
        op.function.nodes.append(node)
    return results


def branch(op: Op, flag: Array, then: Body, otherwise: Body, shapes: Sequence[Shape] = ()) -> list[Array]:
    """Run one of two bodies. A size in which they differ is bound to that in `shapes`, or else to a new symbol."""
    flag = _as_flag(op, flag)
    (first, firsts), (second, seconds) = _region(op, then), _region(op, otherwise)
    if [(x.rank, x.dtype) for x in firsts] != [(x.rank, x.dtype) for x in seconds]:
        raise op.unsupported("has branches that differ in the number, ranks or types of their results")

    @functools.cache
    def common(a: Size, b: Size, wanted: Size | None) -> Size:
        if not _measured_in(first, a) and not _measured_in(second, b):
            return bind(op, a if a == b else select(flag.at(()), scalar(a, "i64"), scalar(b, "i64")), wanted)
        # Each branch measures the same symbol as it ends.
        is_new = wanted is None or is_pending(op, wanted)
        size = bind(first, scalar(a, "i64"), wanted)
        if is_new:
            _define(second, list(poly.variables(size)), [scalar(b, "i64")])
        return size if is_new else bind(second, b, size)

    common_shapes = [
        tuple(map(common, a.shape, b.shape, shapes[number] if shapes else [None] * a.rank))
        for number, (a, b) in enumerate(zip(firsts, seconds))
    ]
    for inner, results in ((first, firsts), (second, seconds)):
        for number, (x, shape) in enumerate(zip(results, common_shapes)):
            if x.shape != shape:
                copy = elementwise(shape, x.at(poly.counters(x.rank)), op.location).without_empty_loads()
                inner.function.nodes.append(copy)
                results[number] = Array(copy.results[0], shape, x.dtype)
    return _append(op, IF, [flag], [_finished(first, firsts), _finished(second, seconds)], firsts)


def loop(op: Op, start: Sequence[Array], test: Body, step: Body) -> list[Array]:
    """Apply `step` to some arrays for as long as `test` gives true for them."""
    check = _finished(*_region(op, lambda inner, *state: [_as_flag(inner, *test(inner, *state))], start))
    inner, stepped = _region(op, step, start)
    if [(x.shape, x.dtype) for x in stepped] != [(x.shape, x.dtype) for x in start]:
        raise op.unsupported("changes the shape or the type of a value from one iteration to the next")
    inner.function.is_loop_body = True
    return _append(op, WHILE, start, [check, _finished(inner, stepped)], start)


def repeat(op: Op, count: Scalar, start: Sequence[Array], step: Body) -> list[Array]:
    """Apply `step(op, iteration, *state)` to some arrays `count` times. The iteration is an i64 expression."""

    def test(inner: Op, done: Array, *state: Array) -> list[Array]:
        return [inner.map((), lambda _: compare("lt", done.at(()), scalar(count, "i64")))]

    def counted(inner: Op, done: Array, *state: Array) -> list[Array]:
        results = step(inner, done.at(()), *state)
        return [inner.map((), lambda _: done.at(()) + 1), *results]

    if count == 0:
        return list(start)
    return loop(op, [op.map((), lambda _: scalar(0, "i64")), *start], test, counted)[1:]


def _as_flag(op: Op, x: Array) -> Array:
    return op.map((), lambda _: x.reshape(()).at((), "i1"))
