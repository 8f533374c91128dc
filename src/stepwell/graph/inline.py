"""Compute an elementwise operation inside an operation that reads it."""

from dataclasses import replace

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load
from stepwell.ir.loops.function import Generic
from stepwell.ir.loops.reindex import redirect
from stepwell.ir.mlir.context import fused


def inline(producer: Generic, consumer: Generic) -> Generic | None:
    """Return the consumer with the producer's body in place of its loads, or None if the indices do not allow it."""
    (value,) = producer.body

    def change(load: Load) -> Expr | None:
        inner: Expr | None = value
        if load.args and value.loops and (not isinstance(value, Load) or value.args or value.padding):
            return None
        if load.padding:
            inner = _padded_view(producer, load) or _guarded(producer, load)
        if inner is None:
            return None
        (inner,) = expr.substitute([inner], poly.bind_loops(load.index))
        if load.args and isinstance(inner, Load) and value.loops:
            return Load(inner.tensor, inner.shape, inner.index, None, load.args)
        return inner

    result = redirect(consumer, producer.results[0], producer.shape, change)
    return result and replace(result, location=fused(consumer.location, producer.location))


def _padded_view(producer: Generic, load: Load) -> Load | None:
    """Move padding from a view to the tensor behind it, if leaving the view means leaving that tensor."""
    (view,) = producer.body
    if (
        not isinstance(view, Load)
        or view.args
        or not load.padding
        or (view.padding and view.padding.fill is not load.padding.fill)
    ):
        return None
    shape, index, padded = list(view.shape), list(view.index), set(view.padded_dims)
    for number in load.padding.dims:
        counter = poly.loop(number)
        if number >= producer.parallel:
            padded.add(len(shape))
            shape.append(1)
            index.append(counter.poly)
            continue
        dims = [dim for dim, position in enumerate(view.index) if counter in poly.variables(position)]
        if len(dims) != 1:
            return None
        shift = view.index[dims[0]] - counter.poly
        if poly.loops_in(shift) or not (
            poly.at_most(shift, 0) and poly.at_most(shape[dims[0]], producer.shape[number] + shift)
        ):
            return None
        padded.add(dims[0])
    return Load(view.tensor, tuple(shape), tuple(index), None, ()).with_padding(padded, load.padding.fill)


def _guarded(producer: Generic, load: Load) -> Expr | None:
    """Select between the producer's value and the padding. The producer's own loads become safe at any index."""
    assert load.padding
    leaving = {poly.loop(dim) for dim in load.padding.dims}
    if any(inner.args for inner in producer.loads):
        return None
    safe = producer.with_loads(
        lambda e: e.with_padding(
            {*e.padded_dims, *(d for d, index in enumerate(e.index) if leaving & poly.variables(index))}
        )
    )
    if any(
        atom.args
        for part in expr.walk(safe.body)
        for i in part.indices
        for m in poly.terms(poly.split_constant(i)[1])
        for atom in m
    ):
        return None  # a quotient or an extremum was simplified for counters that are never negative
    inside = expr.const(1, "i1")
    for dim in load.padding.dims:
        counter = expr.Index(poly.loop(dim).poly)
        inside &= expr.compare("lt", expr.Index(-1), counter) & expr.compare("lt", counter, expr.Index(load.shape[dim]))
    return expr.select(inside, safe.body[0], load.padding.fill)
