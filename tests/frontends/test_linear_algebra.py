"""Factorizations, and what PyTorch builds on them."""

import pytest
import torch
from helpers import assert_same, check, strict
from torch import linalg
from torch.export import Dim

import stepwell


def matrices(*shape):
    return torch.randn(shape, dtype=torch.float64)


def positive(*batch, order):
    a = matrices(*batch, order, order)
    return a @ a.mT + order * torch.eye(order)


@pytest.mark.parametrize("shape", [(1, 1), (2, 9, 4), (4, 9), (0, 3), (19, 19)])
def test_lu_and_qr(shape):
    check(
        lambda a: (*linalg.lu(a), *linalg.lu_factor_ex(a), *linalg.qr(a), *linalg.qr(a, "complete")),
        matrices(*shape),
        levels=(2,),
    )


def test_solvers():
    def function(a, b):
        lower = linalg.cholesky(a)
        triangular = (
            linalg.solve_triangular(lower, b, upper=False),
            linalg.solve_triangular(lower.mT, b.mT, upper=True, left=False),
        )
        return (
            *triangular,
            linalg.cholesky(a, upper=True),
            torch.cholesky_solve(b, lower),
            linalg.solve(a.flip(-1), b),
            linalg.inv(a),
            linalg.det(a.flip(-1)),
        )

    check(function, positive(3, order=6), matrices(3, 6, 2))


def test_open_order():
    def function(a):
        return linalg.inv(a), linalg.cholesky(a), *linalg.slogdet(a), *linalg.qr(a)

    order = Dim("order")
    program = stepwell.compile(function, (positive(order=3),), dynamic_shapes=({0: order, 1: order},))
    for size in (2, 37):
        assert_same(program(a := positive(order=size)), function(a))


@pytest.mark.parametrize(
    ("function", "problem"), [(linalg.inv, "singular"), (linalg.cholesky, "not positive-definite")]
)
def test_a_failure_is_an_error(function, problem):
    program = stepwell.compile(lambda a: function(a), (torch.eye(3),))
    with pytest.raises(RuntimeError, match=problem):
        program(torch.ones(3, 3))
    with pytest.raises(RuntimeError):
        torch.compile(lambda a: function(a), backend="stepwell")(torch.ones(3, 3))


def test_a_status_names_the_step_that_failed():
    check(
        lambda a: (linalg.cholesky_ex(a).info, linalg.lu_factor_ex(a).info, linalg.det(a)),
        torch.ones(2, 3, 3),
        levels=(2,),
    )


def test_qr_of_huge_and_of_finished_columns():
    check(lambda a, b: (*linalg.qr(a), *linalg.qr(b)), torch.randn(4, 3) * 1e30, torch.randn(4, 3).triu(), levels=(2,))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_gradients_of_solves_and_determinants(is_transposed):
    def loss(a, b):
        return linalg.solve_ex(a, b).result.sin().sum() + linalg.det(a) / 100 + linalg.slogdet(a).logabsdet

    a = positive(order=5) / 4 + matrices(5, 5).triu()
    given = (a.mT if is_transposed else a).requires_grad_(), matrices(5, 2).requires_grad_()
    assert_same(torch.autograd.grad(strict(loss)(*given), given), torch.autograd.grad(loss(*given), given))
