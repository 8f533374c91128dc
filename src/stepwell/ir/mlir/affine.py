"""Polynomials to and from MLIR's affine maps."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops import poly
from stepwell.ir.loops.poly import Atom, Shape, Size


def to_map(results: Sequence[Size], dims: int, symbols: int = 0) -> Any:
    return _to_map(tuple(results), dims, symbols)


@cache
def _to_map(results: Shape, dims: int, symbols: int) -> Any:
    return ir.AffineMapAttr.get(ir.AffineMap.get(dims, symbols, [_to_affine(result) for result in results]))


def _to_affine(size: Size) -> Any:
    total = ir.AffineConstantExpr.get(0)
    for monomial, factor in sorted(poly.terms(size).items()):
        term = ir.AffineConstantExpr.get(factor)
        for atom in monomial:
            term = _atom_to_affine(atom) * term
        total = total + term
    return total


def _atom_to_affine(atom: Atom) -> Any:
    if not atom.args:
        return {"loop": ir.AffineDimExpr, "symbol": ir.AffineSymbolExpr}[atom.kind].get(atom.number)
    if atom.kind in ("min", "max"):
        a, b = map(_to_affine, atom.args)
        is_less = (
            ir.AffineFloorDivExpr.get(a - b, _to_affine(2**62)) * -1
        )  # a map has no extrema, but this is 1 if a < b, else 0
        return b + (a - b) * is_less if atom.kind == "min" else a + (b - a) * is_less
    return {"floordiv": ir.AffineFloorDivExpr, "mod": ir.AffineModExpr}[atom.kind].get(*map(_to_affine, atom.args))


def from_map(attribute: Any, symbols: Sequence[Atom] = ()) -> Shape:
    return _from_map(attribute, tuple(symbols))


@cache
def _from_map(attribute: Any, symbols: tuple[Atom, ...]) -> Shape:
    def read(part: Any) -> Size:
        if isinstance(part, ir.AffineConstantExpr):
            return int(part.value)
        if isinstance(part, ir.AffineDimExpr):
            return poly.loop(part.position).poly
        if isinstance(part, ir.AffineSymbolExpr):
            return symbols[part.position].poly  # type: ignore[no-any-return]
        a, b = read(part.lhs), read(part.rhs)
        if isinstance(part, ir.AffineAddExpr | ir.AffineMulExpr):
            return a + b if isinstance(part, ir.AffineAddExpr) else a * b
        if isinstance(part, ir.AffineCeilDivExpr):
            return poly.ceil_div(a, b)
        return poly.divide(a, b)[isinstance(part, ir.AffineModExpr)]

    return tuple(read(result) for result in attribute.value.results)


def is_indexing_expression(index: Size) -> bool:
    """Whether an indexing map can hold an index: a sum of loops and their quotients, times positive constants."""
    for monomial, factor in poly.terms(index).items():
        if len(monomial) > 1 or factor < 0:
            return False
        for atom in monomial:
            quotient = atom.kind in ("floordiv", "mod") and isinstance(atom.args[1], int)
            if atom.kind != "loop" and not (quotient and is_indexing_expression(atom.args[0])):
                return False
    return True
