"""A kernel's sizes as formulas for the runtime, and how many bits its indices need."""

from collections.abc import Sequence

from stepwell.ir.analysis.attention import Attention
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Apply
from stepwell.ir.loops.function import Function, Generic
from stepwell.ir.loops.poly import Atom, Shape, Size
from stepwell.runtime.formula import SIZE, Formula
from stepwell.runtime.gpu.kernel import NARROW_INDICES


def formula(size: Size) -> Formula:
    if isinstance(size, int):
        return size
    return ["add", *(["mul", factor, *map(_atom, monomial)] for monomial, factor in sorted(size.terms.items()))]


def _atom(atom: Atom) -> Formula:
    if not atom.args:
        return [SIZE, atom.number]
    a, b = atom.args
    return [atom.kind, formula(a), formula(b if atom.kind in ("min", "max") else poly.maximum(b, 1))]


def _magnitude(index: Size, loops: Shape) -> Size:
    """A bound on the absolute value of an index and of its parts, given the absolute values of the symbols."""

    def of(atom: Atom) -> Size:
        if atom.args:
            return sum(_magnitude(arg, loops) for arg in atom.args)
        if atom.kind == "loop":
            return _magnitude(loops[atom.number], ())
        return poly.symbol(atom.number).poly if atom.kind == "symbol" else 0  # one from data is within its tensor

    return sum(poly.product(map(of, monomial)) * abs(factor) for monomial, factor in poly.terms(index).items())


def reach_of(kernel: Function) -> Sequence[Size] | None:
    """Bounds on a kernel's indices, or None unless 32 bits hold them at usual sizes. The runtime checks open ones."""
    if attention := Attention.in_kernel(kernel):
        # The scores are never stored, so nothing counts all the pairs of a query and a key.
        tensors, nest = [view.tensor for view in kernel.outputs], attention.nest
        roots = [attention.query, attention.key, attention.value, attention.score, attention.shift, attention.result]
        ranges = [nest.sizes[: nest.parallel], nest.sizes[nest.parallel :]]
        bodies = [([*roots, *nest.values], (*nest.sizes, attention.features))]
    else:
        tensors, nodes = [*kernel.made()], [node for node in kernel.nodes if isinstance(node, Generic)]
        ranges = [part for node in nodes for part in (node.shape, node.sizes[node.parallel :])]
        bodies = [([*node.body, *node.init], node.sizes) for node in nodes]
    bounds = [_magnitude(tensor.count, ()) for tensor in (*kernel.inputs, *tensors)]
    bounds += [_magnitude(poly.product(sizes), ()) for sizes in ranges]
    for roots, loops in bodies:
        for part in expr.walk(roots):
            bounds += [_magnitude(index, loops) for index in part.indices]
            if isinstance(part, Apply) and any(isinstance(arg, Apply) and arg.type == "index" for arg in part.args):
                return None  # it computes on an index from data, which may be anything
    if any(poly.estimate(bound) > NARROW_INDICES for bound in bounds):
        return None
    return [bound for bound in dict.fromkeys(bounds) if not isinstance(bound, int)]
