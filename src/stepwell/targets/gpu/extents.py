"""A kernel's sizes as formulas for the runtime, and how many bits its indices need."""

from collections.abc import Sequence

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
    bounds = [_magnitude(tensor.count, ()) for tensor in (*kernel.inputs, *kernel.made())]
    for node in kernel.nodes:
        if not isinstance(node, Generic):
            continue
        bounds += [_magnitude(poly.product(part), ()) for part in (node.shape, node.sizes[node.parallel :])]
        for part in expr.walk(node.body + node.init):
            bounds += [_magnitude(index, node.sizes) for index in part.indices]
            if isinstance(part, Apply) and any(isinstance(arg, Apply) and arg.type == "index" for arg in part.args):
                return None  # it computes on an index from data, which may be anything
    if any(poly.estimate(bound) > NARROW_INDICES for bound in bounds):
        return None
    return [bound for bound in dict.fromkeys(bounds) if not isinstance(bound, int)]
