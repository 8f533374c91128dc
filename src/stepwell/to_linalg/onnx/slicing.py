"""Operators that cut, join and pad."""

import math
from collections.abc import Sequence

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Index, compare, select
from stepwell.ir.loops.poly import Size
from stepwell.to_linalg.builder.constants import expect, folded, resolve
from stepwell.to_linalg.builder.op import Array, as_index, scalar, with_item, word
from stepwell.to_linalg.onnx.arguments import (
    MOST_STEP,
    by_axis,
    checked_axes,
    every,
    least,
    listed,
    most,
    single,
    step_count,
    wrapped,
)
from stepwell.to_linalg.onnx.lowering import Node, lowers
from stepwell.to_linalg.onnx.reshaping import counts
from stepwell.to_linalg.ops import views

_END = 2**63 - 1


@lowers("Concat")
def concatenate(op: Node, first: Array, *others: Array, axis: int = 1) -> Array:
    pieces, axis = (first, *others), op.axis(axis, first.rank)
    if any((piece.rank, piece.dtype) != (first.rank, first.dtype) for piece in others) or not first.rank:
        raise op.invalid("joins scalars, or tensors of different ranks or types")
    columns = enumerate(zip(*(piece.shape for piece in pieces)))
    shape = [sum(sizes) if dim == axis else op.same_size(sizes) for dim, sizes in columns]
    return views.concatenate(op.giving((shape, first.dtype)), pieces, axis) if others else first


def part(op: Node, x: Array, axis: int, start: Size, count: Size) -> Array:
    shape = with_item(x.shape, axis, count)
    return op.map(shape, lambda index: x.at(with_item(index, axis, start + index[axis])), x.dtype)


def pieces_of(op: Node, x: Array, axis: int, lengths: Sequence[Expr]) -> list[Array]:
    total = compare("eq", sum(lengths, word(0)), word(x.shape[axis]))
    expect(op, total, "has parts that do not add up to the size of its input")
    sizes = counts(op, lengths, "size")
    return [part(op, x, axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


@lowers("Split")
def split_(
    op: Node,
    x: Array,
    given: Array | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
) -> list[Array]:
    axis, count = op.axis(axis, x.rank), op.outputs
    if not x.rank or num_outputs not in (None, count):
        raise op.invalid(f"cannot split a tensor of rank {x.rank} in {num_outputs or count} for {count} outputs")
    if split or (given and given.shape != (0,)):
        return pieces_of(op, x, axis, listed(op, split or given, "split", count))
    size = x.shape[axis]
    each = poly.ceil_div(size, count) if num_outputs else size // count
    last = size - each * (count - 1) if num_outputs else each
    return pieces_of(op, x, axis, [word(each)] * (count - 1) + [word(last)])


def _bound(op: Node, position: Expr, size: Size, low: Expr, high: Expr) -> Expr:
    """A start or an end, counted from the start and clamped."""
    (known,) = folded(op, [position])
    # Exporters write the largest integer of either width for "to the end".
    if isinstance(known, int) and not isinstance(size, int) and abs(known) >= 2**31 - 1:
        return high if known > 0 else low
    return most(least(wrapped(position, size), high), low)


def _may_change_sign(bound: Size | Expr) -> bool:
    return isinstance(bound, poly.Poly) and not (poly.at_most(0, bound) or poly.at_most(bound, -1))


def _unless_empty(op: Node, value: Expr) -> Expr:
    """A simpler form of a size, which is equal if no open size is 0. A call in which it is not equal fails."""
    (size,) = folded(op, [value])
    if not isinstance(size, poly.Poly):
        return value
    symbols = [atom for atom in poly.variables(size) if atom.low == 0 and atom not in op.scope.measured]
    positive = {atom: poly.symbol(atom.number, 1, atom.high) for atom in symbols}
    simple = poly.substitute(size, {atom: other.poly for atom, other in positive.items()})
    simple = poly.substitute(simple, {other: atom.poly for atom, other in positive.items()})
    op.require(expr.equal(size, simple))
    return word(simple)


@lowers("Slice")
def slice_(
    op: Node,
    x: Array,
    given_starts: Array | None = None,
    given_ends: Array | None = None,
    given_axes: Array | None = None,
    given_steps: Array | None = None,
    *,
    starts: list[int] | None = None,
    ends: list[int] | None = None,
    axes: list[int] | None = None,
) -> Array:
    begins = listed(op, given_starts or starts, "starts")
    count = len(begins)
    chosen = checked_axes(op, listed(op, given_axes or axes or range(count), "axes", count), x.rank)
    strides = listed(op, given_steps or [1] * count, "steps", count)
    expect(op, every(compare("ne", step, 0) for step in strides), "has a step of 0")
    steps = [most(least(step, MOST_STEP), -MOST_STEP) for step in by_axis(chosen, strides, [1] * x.rank)]
    begins = by_axis(chosen, begins, [0] * x.rank)
    stops = by_axis(chosen, listed(op, given_ends or ends, "ends", count), [_END] * x.rank)
    firsts, lengths = [], []
    for size, start, stop, step in zip(x.shape, begins, stops, steps):
        back = select(compare("lt", step, 0), word(1), 0)
        first, last = (_bound(op, at, size, low, word(size) - back) for at, low in ((start, word(0)), (stop, -back)))
        first = select(compare("lt", step, 0), least(first, size - 1), first)  # which is -1 if there is nothing
        first, length = most(first, 0), step_count(last - first, step)
        if any(_may_change_sign(bound) for bound in folded(op, [start, stop])):
            # A bound such as `n - 1` would count from the end if `n` were 0, and that would spoil every later shape.
            first, length = _unless_empty(op, first), _unless_empty(op, length)
        span = folded(op, [stop - start])[0] if op.scope.is_nested else stop - start
        if not isinstance(span, Expr) and isinstance(folded(op, [length])[0], Expr):
            # A slice such as `i : i + 1` has a known length unless it is clamped, and a loop needs known shapes.
            length, clamped = step_count(word(span), step), length
            expect(op, compare("eq", length, clamped), "in a branch or a loop has a slice that leaves its input")
        firsts.append(first)
        lengths.append(length)
    if op.scope.is_nested:
        shape, offsets, moves = resolve(op, lengths), folded(op, firsts), folded(op, steps)
    else:
        resolved = resolve(op, lengths + firsts)
        shape, offsets, moves = resolved[: x.rank], list(resolved[x.rank :]), list(resolve(op, steps, -math.inf))

    def position(first: Size | Expr, step: Size | Expr, i: Size) -> Size | Expr:
        if isinstance(first, Expr) or isinstance(step, Expr):
            return as_index(word(first)) + as_index(word(step)) * Index(i)
        return first + step * i

    return op.map(shape, lambda index: x.at(list(map(position, offsets, moves, index))), x.dtype)


@lowers("Pad")
def pad(
    op: Node,
    x: Array,
    given: Array | None = None,
    fill: Array | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
    pads: list[int] | None = None,
    paddings: list[int] | None = None,
    value: float = 0.0,
) -> Array:
    chosen = checked_axes(op, listed(op, axes or range(x.rank), "axes"), x.rank)
    amounts = listed(op, given or pads or paddings, "pads", 2 * len(chosen))
    lows, highs = (by_axis(chosen, half, [0] * x.rank) for half in (amounts[: len(chosen)], amounts[len(chosen) :]))
    given_amounts = (word(a) for a in folded(op, amounts) if not isinstance(a, poly.Poly))
    expect(op, every(compare("lt", abs(most(a, -MOST_STEP)), MOST_STEP) for a in given_amounts), "pads by too much")
    shape = counts(op, [word(size) + low + high for size, low, high in zip(x.shape, lows, highs)], "size once padded")
    if mode == "constant":
        before = resolve(op, lows, -math.inf)
        dims = [dim for dim in range(x.rank) if before[dim] != 0 or shape[dim] != x.shape[dim]]
        filler = single(op, fill, "constant_value") if fill and fill.shape != (0,) else scalar(value, x.dtype)

        def padded(index: poly.Shape) -> Expr:
            moved = [i - low for i, low in zip(index, before)]
            if isinstance(filler, expr.Const):
                return x.padded(moved, dims, filler.value)
            return select(
                every(expr.in_bounds(moved[dim], x.shape[dim]) for dim in dims), x.padded(moved, dims), filler
            )

        return op.map(shape, padded, x.dtype)
    if mode not in ("edge", "reflect", "wrap"):
        raise op.invalid(f"has the mode {mode!r}")
    # Negative amounts crop first, and what is left is extended.
    kept = [word(size) + least(low, 0) + least(high, 0) for size, low, high in zip(x.shape, lows, highs)]
    has_source = every(compare("gt", left, 0) | compare("eq", left, word(size)) for left, size in zip(kept, shape))
    expect(op, has_source, "has no elements to extend")
    resolved = resolve(op, [*kept, *(most(low, 0) for low in lows), *(most(-low, 0) for low in lows)])

    def source(dim: int, i: Size) -> Size:
        left, added, cropped = resolved[dim :: x.rank]
        return cropped + (i if left == shape[dim] else _extended(mode, i - added, left, added, shape[dim]))

    return op.map(shape, lambda index: x.at([source(dim, i) for dim, i in enumerate(index)]), x.dtype)


def _extended(mode: str, position: Size, size: Size, added: Size, total: Size) -> Size:
    """The position that padding in a given mode reads, for one that may lie outside a dimension."""
    last = poly.maximum(size - 1, 0)
    if mode == "edge":
        return poly.minimum(poly.maximum(position, 0), last)
    if mode == "wrap":
        return (position + added * last + added) % (last + 1)
    turned = poly.maximum(position, -position)
    if not (poly.at_most(added, last) and poly.at_most(total - added - size, last)):
        turned %= poly.maximum(2 * last, 1)
    return poly.minimum(turned, 2 * last - turned)
