"""The few operators of `torch.linalg` in terms of which the front end writes the others."""

from collections.abc import Sequence

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import compare
from stepwell.to_linalg.builder.op import Array, Op, scalar
from stepwell.to_linalg.ops import factorizations
from stepwell.to_linalg.ops.factorizations import as_matrices
from stepwell.to_linalg.ops.lowering import lowers


def _finished(op: Op, results: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(op.finish(result, number) for number, result in enumerate(results))


@lowers("_linalg_check_errors")
def check_status(op: Op, info: Array, name: str = "a factorization", is_matrix: bool = True) -> None:
    problem = "is not positive-definite" if "cholesky" in name else "is singular"
    op.check(info.shape, lambda index: compare("eq", info.at(index), 0), "RuntimeError", f"{name}: a matrix {problem}")


@lowers("linalg_cholesky_ex")
def cholesky(op: Op, a: Array, upper: bool, checks: bool) -> tuple[Array, ...]:
    factor, info = factorizations.cholesky(op, as_matrices(op, a, transposes=upper))
    if checks:
        check_status(op, info, "torch.linalg.cholesky_ex")
    return _finished(op, [as_matrices(op, factor, transposes=upper), info])


@lowers("linalg_lu_factor_ex")
def lu(op: Op, a: Array, pivots: bool, checks: bool) -> tuple[Array, ...]:
    results = factorizations.lu(op, as_matrices(op, a))
    if checks:
        check_status(op, results[2], "torch.linalg.lu_factor_ex")
    return _finished(op, results)


@lowers("stepwell.pivots_to_rows")
def pivots_to_rows(op: Op, pivots: Array, rows: int) -> Array:
    limit = scalar(op.shape[-1], "i64")
    op.check(
        pivots.shape,
        lambda i: compare("lt", pivots.at(i, "i64") - 1, limit, True),
        "RuntimeError",
        "a pivot is out of range",
    )
    flat = pivots.reshape((poly.product(pivots.shape[:-1]), pivots.shape[-1]))
    return op.finish(factorizations.permutation(op, flat, op.shape[-1]))


@lowers("linalg_solve_triangular")
def solve_triangular(op: Op, a: Array, b: Array, upper: bool, left: bool, has_unit_diagonal: bool) -> Array:
    return factorizations.solve_triangular(op, a, b, not upper, left, has_unit_diagonal)


@lowers("geqrf", "stepwell.householder_qr")
def qr(op: Op, a: Array) -> tuple[Array, ...]:
    return _finished(op, factorizations.qr(op, as_matrices(op, a)))


@lowers("ormqr")
def times_orthogonal(op: Op, reflections: Array, scales: Array, x: Array, left: bool, transposes: bool) -> Array:
    columns = as_matrices(op, x, transposes=not left)
    product = factorizations.times_reflections(op, reflections, scales, columns, transposes == left)
    return op.finish(as_matrices(op, product, transposes=not left))


lowers("linalg_householder_product")(factorizations.orthogonal_factor)
