"""Express a load in another shape of the same tensor, which is how passes see through reshapes."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Expr, Load, Tensor
from stepwell.ir.loops.function import Generic, View, elementwise
from stepwell.ir.loops.poly import Shape, Size
from stepwell.ir.loops.writer import has_indexing_map


@dataclass(frozen=True)
class _Dim:
    size: Size
    index: Size
    padded: bool = False


@dataclass(frozen=True)
class Split:
    """A loop crosses a boundary of the wanted shape, and would not if it were two loops."""

    loop: int
    outer: Size
    inner: Size


def _dims(load: Load) -> list[_Dim]:
    return [_Dim(size, index, dim in load.padded_dims) for dim, (size, index) in enumerate(zip(load.shape, load.index))]


def _with_dims(load: Load, dims: list[_Dim]) -> Load:
    gathers = any(atom.kind == "operand" for dim in dims for atom in poly.variables(dim.index))
    moved = Load(
        load.tensor,
        tuple(d.size for d in dims),
        tuple(d.index for d in dims),
        load.padding,
        load.args if gathers else (),
    )
    return moved.with_padding(number for number, dim in enumerate(dims) if dim.padded)


def _divide(index: Size, divisor: Size, sizes: Shape) -> tuple[Size, Size] | Split | None:
    whole, rest = poly.split_multiple(index, divisor)
    if poly.stays_within(rest, divisor, sizes):
        return whole, rest
    for loop in sorted(poly.loops_in(rest)):
        inner = poly.exact_quotient(divisor, poly.coefficient(rest, loop) or 0)
        outer = poly.exact_quotient(sizes[loop.number], inner or 0)
        if inner is not None and outer is not None and 1 not in (inner, outer) and poly.at_most(0, inner):
            return Split(loop.number, outer, inner)
    return None


def tidy(load: Load, sizes: Shape) -> Load:
    """A load's canonical form: no idle padding, no dimension of one element, one loop to a dimension if possible."""
    pending, dims = _dims(load), []
    while pending:
        dim = pending.pop(0)
        if dim.padded and not poly.stays_within(dim.index, dim.size, sizes):
            dims.append(dim)
            continue
        steps = [poly.coefficient(dim.index, loop) or 1 for loop in sorted(poly.loops_in(dim.index))]
        for step in sorted(steps, key=poly.estimate, reverse=True):
            outer = poly.exact_quotient(dim.size, step)
            if (
                poly.estimate(step) > 1
                and outer is not None
                and isinstance(parts := _divide(dim.index, step, sizes), tuple)
            ):
                pending[:0] = [_Dim(outer, parts[0]), _Dim(step, parts[1])] if outer != 1 else []
                if outer != 1:
                    break
        else:
            dims += [_Dim(dim.size, dim.index)] * (dim.size != 1)
    return _with_dims(load, dims)


def reshaped(load: Load, shape: Shape, sizes: Shape) -> Load | Split | None:
    """The same load in another shape, for loops of `sizes`; or the split of a loop that would allow it."""
    old = [dim for dim in _dims(load) if dim.size != 1]
    new: list[_Dim] = []
    for position, wanted in reversed(list(enumerate(shape))):
        if wanted == 1:
            new.append(_Dim(1, 0))
            continue
        is_last = all(size == 1 for size in shape[:position])
        if not old:
            return None
        dim = old.pop()
        while old and (is_last or poly.exact_quotient(dim.size, wanted) is None):
            outer = old.pop()
            if dim.padded or outer.padded:
                return None
            dim = _Dim(outer.size * dim.size, outer.index * dim.size + dim.index)
        if dim.size != wanted and not is_last:
            rest = poly.exact_quotient(dim.size, wanted)
            parts = None if dim.padded or rest is None else _divide(dim.index, wanted, sizes)
            if rest is None or not isinstance(parts, tuple):
                return parts if isinstance(parts, Split) else None
            old.append(_Dim(rest, parts[0]))
            dim = _Dim(wanted, parts[1])
        new.append(_Dim(wanted, dim.index, dim.padded))
    return _with_dims(load, new[::-1] + [dim for dim in _dims(load) if dim.size == 1 and dim.padded])


def over_own_loops(part: Expr, node: Generic) -> tuple[Generic, Load]:
    """Return an operation that computes part of a node's body over only the loops that it uses, and its load."""
    used = sorted(part.loops)
    (value,) = expr.substitute([part], dict(zip(used, poly.counters(len(used)))))
    apart = elementwise([node.sizes[loop.number] for loop in used], value, node.location)
    return apart, View(apart.results[0], apart.shape).at([loop.poly for loop in used])


def may_be_idle(part: Expr, node: Generic) -> bool:
    """Whether a loop that a part of a node's body does not use may be empty.

    The part's loads then need not be in range.
    """
    return any(not poly.at_most(1, size) for n, size in enumerate(node.sizes) if poly.loop(n) not in part.loops)


def redirect(node: Generic, tensor: Tensor, shape: Shape, change: Callable[[Load], Expr | None]) -> Generic | None:
    """Replace every load of a tensor, splitting loops as needed. Returns None if any cannot be replaced.

    `change` is given a load in `shape`, which may be followed by padded dimensions of one element.
    """
    replacements: dict[Load, Expr] = {}
    for load in (load for load in node.loads if load.tensor is tensor):
        moved = reshaped(load, shape, node.sizes)
        if isinstance(moved, Split):
            return redirect(node.with_split(moved.loop, moved.outer, moved.inner), tensor, shape, change)
        changed = moved and change(moved)
        if changed is None or any(arg_load.tensor is tensor for arg_load in expr.loads(load.args)):
            return None
        replacements[load] = changed
    node = node.with_expressions(lambda roots: expr.replace(roots, replacements))
    node = node.with_loads(lambda load: tidy(load, node.sizes))
    return node if all(has_indexing_map(load) for load in node.loads if load.padding) else None
