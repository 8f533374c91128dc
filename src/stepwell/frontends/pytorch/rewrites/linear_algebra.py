"""Solvers, inverses and determinants, from the factorizations that have lowerings."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, linalg

from stepwell.frontends.pytorch.rewrites.registry import aten, counting, require, rewrites, rewrites_if_defined


@torch.library.custom_op("stepwell::pivots_to_rows", mutates_args=())
def pivots_to_rows(pivots: Tensor, rows: int) -> Tensor:
    """For each row of an LU factorization, the row of the matrix that it came from."""
    matrices = pivots.new_zeros((*pivots.shape[:-1], rows, pivots.shape[-1]), dtype=torch.float32)
    return torch.lu_unpack(matrices, pivots, unpack_data=False)[0].argmax(-2)


pivots_to_rows.register_fake(lambda pivots, rows: pivots.new_empty((*pivots.shape[:-1], rows), dtype=torch.int64))


@torch.library.custom_op("stepwell::householder_qr", mutates_args=())
def householder_qr(a: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.geqrf`, which PyTorch cannot trace with open sizes."""
    reflections, scales = torch.geqrf(a)
    return reflections.contiguous(), scales


householder_qr.register_fake(
    lambda a: (a.new_empty(a.shape), a.new_empty((*a.shape[:-2], torch.sym_min(*a.shape[-2:]))))
)


def _by_columns(x: Tensor) -> Tensor:
    """Matrices in the layout that LAPACK gives, since views that were traced after an operator rely on that."""
    return x.mT.contiguous().mT


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand(a.shape)


@rewrites(aten.triangular_solve.default)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return _by_columns(x), _by_columns(a.expand(*x.shape[:-2], -1, -1).clone())


@rewrites_if_defined("aten.cholesky.default")
def _cholesky(a: Tensor, upper: bool = False) -> Any:
    return linalg.cholesky_ex(a, upper=upper, check_errors=True)[0]


@rewrites(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    return _by_columns(linalg.solve_triangular(lower.mH, linalg.solve_triangular(lower, b, upper=False), upper=True))


@rewrites(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    require(factor.diagonal(0, -2, -1) != 0, "cholesky_inverse: a matrix is singular")
    return _cholesky_solve(_identity(factor), factor, upper)


@rewrites(aten.lu_unpack.default)
def _unpack(factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Any:
    *_, rows, columns = factors.shape
    steps, nothing = torch.sym_min(rows, columns), factors.new_empty(0)
    identity = torch.eye(rows, steps, dtype=factors.dtype, device=factors.device)
    return (
        (pivots_to_rows(pivots, rows).unsqueeze(-2) == counting(rows, factors)[:, None]).to(factors.dtype)
        if unpack_pivots
        else nothing,
        factors[..., :steps].tril(-1) + identity if unpack_data else nothing.clone(),
        factors[..., :steps, :].triu() if unpack_data else nothing.clone(),
    )


@rewrites(aten.linalg_lu.default)
def _lu(a: Tensor, *, pivot: bool = True) -> Any:
    return _unpack(*linalg.lu_factor_ex(a, pivot=pivot)[:2])


@rewrites(aten.linalg_lu_solve.default)
def _lu_solve(factors: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Any:
    if not left:
        return _lu_solve(factors, pivots, b.mH, adjoint=not adjoint).mH
    b = b.expand(*torch.broadcast_shapes(factors.shape[:-2], b.shape[:-2]), -1, -1)
    rows = pivots_to_rows(pivots, b.shape[-2]).unsqueeze(-1).expand(b.shape)
    if adjoint:
        halfway = linalg.solve_triangular(factors.mH, b, upper=False)
        x = linalg.solve_triangular(factors.mH, halfway, upper=True, unitriangular=True)
        return _by_columns(torch.empty_like(x).scatter(-2, rows, x))
    halfway = linalg.solve_triangular(factors, b.gather(-2, rows), upper=False, unitriangular=True)
    return _by_columns(linalg.solve_triangular(factors, halfway, upper=True))


@rewrites(aten._linalg_solve_ex.default)
def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    factors, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    x = _lu_solve(factors, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, factors, pivots, info


@rewrites(aten.linalg_inv_ex.default)
def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    factors, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    return _lu_solve(factors, pivots, _identity(a)), info


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers whose product is the determinant, with the LU factorization that they are from.

    PyTorch factors the transpose of a contiguous matrix, and its formulas for the gradients rely on that.
    """
    factors, pivots, _ = linalg.lu_factor_ex(a.mT if a.is_contiguous() else a)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(pivots == counting(a.shape[-1], a) + 1, diagonal, -diagonal), factors, pivots


@rewrites(aten._linalg_det.default)
def _determinant(a: Tensor) -> Any:
    diagonal, *rest = _signed_diagonal(a)
    return diagonal.prod(-1), *rest


@rewrites(aten._linalg_slogdet.default)
def _log_determinant(a: Tensor) -> Any:
    diagonal, *rest = _signed_diagonal(a)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *rest


@rewrites(aten.linalg_qr.default)
def _qr(a: Tensor, mode: str = "reduced") -> Any:
    (*_, rows, columns), (reflections, scales) = a.shape, householder_qr(a)
    kept: Any = rows if mode == "complete" else torch.sym_min(rows, columns)
    q = a.new_empty(0) if mode == "r" else linalg.householder_product(F.pad(reflections, (0, kept - columns)), scales)
    return q, _by_columns(reflections[..., :kept, :].triu())
