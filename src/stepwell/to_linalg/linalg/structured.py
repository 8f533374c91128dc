"""`linalg.generic` and the named operations, which all have indexing maps and a body."""

import functools
from collections.abc import Sequence
from typing import Any

from stepwell.ir.analysis import idioms
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Accumulator, Apply, Expr, Load
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.mlir import affine
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.op import Array, scalar
from stepwell.to_linalg.linalg.lowering import Item, Node, lowers
from stepwell.to_linalg.linalg.tensors import written
from stepwell.to_linalg.ops.normalization import softmax_parts


@lowers("linalg.index")
def index(node: Node) -> Expr:
    return scalar(poly.loop(node.attribute("dim").value).poly, "i64")


@lowers("linalg.softmax")
def softmax(node: Node, x: Array, destination: Array) -> Array:
    op = node.giving((x.shape, destination.dtype))
    return op.finish(softmax_parts(op, x, node.attribute("dimension").value, zero_if_masked=False)[0])


def structured(node: Node, attributes: Any, operands: Sequence[Item]) -> list[Item]:
    if any(attribute.value.n_symbols for attribute in attributes):
        raise node.unsupported("has an indexing map with symbols")
    maps, count = [affine.from_map(attribute) for attribute in attributes], len(node.source.results)
    inner = node.over(_loop_sizes(node, attributes[0].value.n_dims, maps, operands))
    inputs = [inner.read(x, at) if isinstance(x, Array) else x for x, at in zip(operands[:-count], maps)]
    outputs = [x for x in operands[-count:] if isinstance(x, Array)]
    totals = [Accumulator(number, x.dtype) for number, x in enumerate(outputs)]
    orders = [_order(x, at) for x, at in zip(outputs, maps[-count:])]
    # Where no loop reduces, an output's element is an input like the others.
    starts = [
        inner.read(x, at) if order is not None and len(order) == len(inner.loops or ()) else total
        for x, at, order, total in zip(outputs, maps[-count:], orders, totals)
    ]
    values = [value for value in inner.run(node.block(), *inputs, *starts) if isinstance(value, Expr)]
    results: dict[int, Array] = {}
    used = [number for number, result in enumerate(node.source.results) if next(iter(result.uses), None)]
    for group in sorted((_needed_by(number, values) for number in used), key=len, reverse=True):
        if group[0] in results:
            continue
        order = orders[group[0]]
        if order is None and len(group) == 1:
            results[group[0]] = _scattered(inner, outputs[group[0]], maps[group[0] - count], values[group[0]])
        elif order is None or any(maps[number - count] != maps[group[0] - count] for number in group):
            raise node.unsupported("has results that depend on each other and differ in their indexing maps")
        else:
            renumbered = {totals[number]: Accumulator(new, totals[number].type) for new, number in enumerate(group)}
            body = expr.replace([values[number] for number in group], renumbered)
            results.update(zip(group, _nest(inner, order, [outputs[number] for number in group], body)))
    return [results.get(number, x) for number, x in enumerate(outputs)]


def _loop_sizes(node: Node, count: int, maps: Sequence[Shape], operands: Sequence[Item]) -> list[Size]:
    pairs = [pair for x, at in zip(operands, maps) if isinstance(x, Array) for pair in zip(at, x.shape)]
    return [
        functools.reduce(node.same, (size for position, size in pairs if position == counter))
        for counter in poly.counters(count)
    ]


def _order(output: Array, index: Shape) -> list[int] | None:
    """The loops that are an output's dimensions, if they visit all of it."""
    atoms = [poly.as_atom(position) for position, size in zip(index, output.shape) if (position, size) != (0, 1)]
    order = [atom.number for atom in atoms if atom and atom.kind == "loop"]
    return order if len(set(order)) == len(atoms) else None


def _needed_by(number: int, values: Sequence[Expr]) -> list[int]:
    """List a result's number, and then those of the results whose running totals it reads.

    Only those are computed together, since a maximum is much faster without its unused position.
    """
    group = [number]
    for member in group:
        group += [e.number for e in expr.walk([values[member]]) if isinstance(e, Accumulator) and e.number not in group]
    return group


def _nest(node: Node, order: list[int], outputs: Sequence[Array], body: Sequence[Expr]) -> list[Array]:
    loops = node.loops or ()
    moved = order + [number for number in range(len(loops)) if number not in order]
    body = expr.substitute(body, {poly.loop(old): poly.loop(new).poly for new, old in enumerate(moved)})
    shape, window = [loops[n] for n in order], [loops[n] for n in moved[len(order) :]]
    if not window:
        (value,) = body
        result = node.map(shape, lambda _: value) if value.loops or expr.loads(body) else node.splat(shape, value)
        return [result.reshape(outputs[0].shape)]
    index = poly.counters(len(shape))
    starts = [node.over(shape).read(x.reshape(shape), index) for x in outputs]
    if len(body) == 1 and (total := _regrouped(node, shape, window, starts[0], body[0])):
        return [total.reshape(outputs[0].shape)]
    return [x.reshape(like.shape) for x, like in zip(node.fold(shape, window, starts, lambda *_: body), outputs)]


def _regrouped(node: Node, shape: Sequence[Size], window: Sequence[Size], start: Expr, update: Expr) -> Array | None:
    """Rewrite a sum or the like in the form that the passes know, or return None for any other reduction.

    That form has 32 bits or more, starts from a constant, and adds the initial value afterwards.
    """
    dtype, wide = update.type, dtypes.widened(update.type)
    if wide != dtype:
        update = _unrounded(update)
        if not isinstance(update, Apply) or len(update.args) != 2:
            return None
        total = dtypes.convert(Accumulator(0, dtype), dtype, wide)
        args = [Accumulator(0, wide) if arg is total else _unrounded(arg) for arg in update.args]
        update = expr.apply(update.name, *args, type=update.type, attributes=update.attributes)
    term = idioms.reduced_term([update])
    if term is None or not isinstance(update, Apply):
        return None
    combine = functools.partial(expr.apply, update.name)
    start = node.folded(dtypes.convert(start, dtype, wide))
    first = start if isinstance(start, expr.Const) else idioms.identity(update) or start
    term = _with_plain_factors(node, term)
    (result,) = node.fold(shape, window, [first], lambda _, __, total: [combine(total, term)])
    if first is start and wide == dtype:
        return result
    return node.map(
        shape, lambda i: dtypes.convert(result.at(i) if first is start else combine(result.at(i), start), wide, dtype)
    )


def _unrounded(value: Expr) -> Expr:
    """The f32 that a half-precision value was rounded from, if it was."""
    inner = value.args[0] if isinstance(value, Apply) and value.name == "arith.extf" else value
    is_rounded = isinstance(inner, Apply) and inner.name == "arith.truncf" and inner.args[0].type == "f32"
    is_step = is_rounded and getattr(inner.args[0], "name", "").startswith("arith.")
    return inner.args[0] if is_step else value


def _with_plain_factors(node: Node, term: Expr) -> Expr:
    """Subtract a quantized operand's zero point once for each element, not once for each product."""

    def plain(factor: Expr) -> Expr:
        if not isinstance(factor, Apply) or factor.name != "arith.subi" or not isinstance(factor.args[1], expr.Const):
            return factor
        load = factor.args[0].args[0] if getattr(factor.args[0], "name", "").startswith("arith.ext") else factor.args[0]
        if not isinstance(load, Load) or load.args:
            return factor
        whole = expr.load(load.tensor, load.shape, poly.counters(len(load.shape)))
        return node.map(load.shape, lambda _: expr.replace([factor], {load: whole})[0]).at(load.index)

    if isinstance(term, Apply) and term.name == "arith.muli":
        return plain(term.args[0]) * plain(term.args[1])
    return term


def _scattered(node: Node, output: Array, index: Shape, value: Expr) -> Array:
    """Lower an output that the loops visit only in part, or through sums of their counters, as a scatter."""
    if not value.accumulates:
        return written(node, output, index, value)
    term = idioms.reduced_term([value])
    if term is None or not isinstance(value, Apply):
        raise node.unsupported("updates a result that its loops do not cover, by something else than a sum or the like")
    return written(node, output, index, term, value.name)
