"""Factorizations and triangular solves: StableHLO's own, and the calls of LAPACK that JAX makes for a CPU."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import compare, select
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.ops import factorizations
from stepwell.to_linalg.ops.factorizations import as_matrices
from stepwell.to_linalg.stablehlo.lowering import Lowering, Node, lowers


def _lapack(name: str) -> Callable[[Lowering], Lowering]:
    """Register the lowering of a routine on real numbers. The layouts that its call asks for mean nothing here.

    With open sizes, the call has the shapes of its results as further operands.
    """
    return lowers(*(f"@lapack_{kind}{name}_ffi" for kind in "sd"))


def _transposed(op: Node, x: Array) -> Array:
    return as_matrices(op, x, transposes=True).reshape((*x.shape[:-2], x.shape[-1], x.shape[-2]))


def _batched(op: Node, batch: Sequence[Any], results: Sequence[Array]) -> list[Array]:
    return [op.rounded(x, dtype).reshape((*batch, *x.shape[1:])) for x, (_, dtype) in zip(results, op.results)]


@lowers("cholesky")
def cholesky(op: Node, a: Array, *, lower: bool = False) -> list[Array]:
    """A matrix that is not positive-definite gives NaNs, as in XLA."""
    factor, info = factorizations.cholesky(op, as_matrices(op, a, transposes=not lower))
    marked = op.map(factor.shape, lambda i: select(compare("eq", info.at(i[:1]), 0), factor.at(i), math.nan))
    return _batched(op, a.shape[:-2], [as_matrices(op, marked, transposes=not lower)])


@_lapack("potrf")
def lapack_cholesky(op: Node, a: Array, *shapes: Array, uplo: int) -> list[Array]:
    is_upper, matrices = chr(uplo) == "U", as_matrices(op, a, transposes=chr(uplo) == "U")
    factor, info = factorizations.cholesky(op, matrices)
    whole = op.map(factor.shape, lambda i: select(expr.before(i[1], i[2]), matrices.at(i), factor.at(i)))
    return _batched(op, a.shape[:-2], [as_matrices(op, whole, transposes=is_upper), info])


@_lapack("getrf")
def lapack_lu(op: Node, a: Array, *shapes: Array) -> list[Array]:
    return _batched(op, a.shape[:-2], factorizations.lu(op, as_matrices(op, a)))


@_lapack("geqrf")
def lapack_qr(op: Node, a: Array, *shapes: Array) -> list[Array]:
    return _batched(op, a.shape[:-2], factorizations.qr(op, as_matrices(op, a)))


@_lapack("orgqr")
def lapack_orthogonal_factor(op: Node, reflections: Array, scales: Array, *shapes: Array) -> Array:
    return factorizations.orthogonal_factor(op, reflections, scales)


@lowers("triangular_solve")
def triangular_solve(
    op: Node, a: Array, b: Array, *, left_side: bool, lower: bool, unit_diagonal: bool, transpose_a: str
) -> Array:
    a, lower = (a, lower) if transpose_a == "NO_TRANSPOSE" else (_transposed(op, a), not lower)
    return factorizations.solve_triangular(op.giving((b.shape, b.dtype)), a, b, lower, left_side, unit_diagonal)


@_lapack("trsm")
def lapack_triangular_solve(
    op: Node, a: Array, b: Array, *others: Array, side: int, uplo: int, trans_x: int, diag: int
) -> Array:
    if any(x.dtype == b.dtype for x in others):
        raise op.unsupported("has a factor for its right side, which is not supported")
    transpose = "NO_TRANSPOSE" if chr(trans_x) == "N" else "TRANSPOSE"
    flags = {"left_side": chr(side) == "L", "lower": chr(uplo) == "L", "unit_diagonal": chr(diag) == "U"}
    return triangular_solve(op, a, b, **flags, transpose_a=transpose)
