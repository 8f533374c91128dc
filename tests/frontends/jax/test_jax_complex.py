"""Complex numbers, Fourier transforms, factorizations and the sampling that is built on them, from JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax_helpers import assert_same, check, normal

import stepwell


def waves(*shape):
    return normal(*shape) + 1j * normal(*shape, seed=1)


def test_arithmetic_and_functions():
    def function(a, b, x):
        sums = a + b, a - 2j, a * b, a * x, a / b, a**2, a**b, -a, a.conj(), abs(a), jnp.angle(a), a == b, jnp.sign(a)
        functions = jnp.exp, jnp.log, jnp.log1p, jnp.expm1, jnp.sqrt, jnp.sin, jnp.cos, jnp.tanh, jnp.sinh
        table = np.exp(1j * np.arange(7)).astype(np.complex64)
        return *sums, *(each(a) for each in functions), a * table, jnp.outer(a[0], np.tile(table, 30))

    check(function, waves(3, 7), waves(7), normal(3, 1))


def test_moves_sums_products_and_loops():
    def function(a, x):
        moved = a.T[1:], jnp.concatenate([a, x]), a[jnp.array([2, 0])], jnp.where(x > 0, a, 1j), jnp.pad(a, 1)
        written = a.at[1].set(2j), a.at[jnp.array([0, 0])].add(a[1:]), jnp.cumsum(a, 1)
        looped = lax.scan(lambda total, row: (total * row + 1j, total), a[0], a)
        return *moved, *written, *looped, a.sum(0), a @ a.conj().T, lax.cond(x[0, 0] > 0, jnp.exp, jnp.conj, a)

    check(function, waves(3, 7), normal(3, 7), levels=(0, 2))


def test_transforms():
    def function(z, x):
        return (
            jnp.fft.fft(z),
            jnp.fft.ifft2(z),
            jnp.fft.rfft(x, 400),
            jnp.fft.irfft2(z),
            jnp.fft.rfftn(x),
            jnp.fft.fft(x, axis=0),
        )

    check(function, waves(3, 4, 9), normal(5, 6))


def solvers(a, b):
    positive = a @ a.mT + 6 * jnp.eye(a.shape[-1])
    lower = jnp.linalg.cholesky(positive)
    triangular = (
        lax.linalg.triangular_solve(lower, b.mT, lower=True, transpose_a=True),
        jax.scipy.linalg.cho_solve((lower, True), b),
    )
    return (
        lower,
        *triangular,
        jnp.linalg.solve(positive, b),
        jnp.linalg.inv(positive),
        *jnp.linalg.slogdet(a),
        *jnp.linalg.qr(b),
        *lax.linalg.lu(b),
    )


def test_factorizations():
    check(solvers, normal(2, 6, 6), normal(2, 6, 3))


def test_an_open_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    program = stepwell.compile(solvers, [jax.ShapeDtypeStruct((batch, 6, n), np.float32) for n in (6, 3)])
    inputs = normal(5, 6, 6), normal(5, 6, 3)
    assert_same(program(*inputs), solvers(*inputs))


def test_a_matrix_that_is_not_positive_gives_nans():
    check(jnp.linalg.cholesky, -jnp.eye(3))


def test_sampling():
    def function(key, a):
        random = jax.random
        normals = random.multivariate_normal(key, a[0], a @ a.T + jnp.eye(3), (4,)), random.orthogonal(key, 3)
        return (
            *normals,
            random.gamma(key, 2.0, (5,)),
            random.poisson(key, 3.0, (5,)),
            random.choice(key, 9, (3,), False),
        )

    check(function, jax.random.key(0), normal(3, 3))


@pytest.mark.parametrize("lower", ["true", "false"])
def test_stablehlo_has_operations_of_its_own(tmp_path, lower):
    (path := tmp_path / "solve.mlir").write_text(f"""
    func.func @main(%a: tensor<3x3xf32>) -> tensor<3x3xf32> {{
      %factor = stablehlo.cholesky %a, lower = {lower} : tensor<3x3xf32>
      %x = "stablehlo.triangular_solve"(%factor, %a) <{{left_side = true, lower = {lower}, unit_diagonal = false,
        transpose_a = #stablehlo<transpose TRANSPOSE>}}> : (tensor<3x3xf32>, tensor<3x3xf32>) -> tensor<3x3xf32>
      return %x : tensor<3x3xf32>
    }}""")
    a = np.float32([[4, 1, 0], [1, 5, 2], [0, 2, 6]])
    factor = np.linalg.cholesky(a, upper=lower == "false")
    np.testing.assert_allclose(stepwell.compile(path)(a), np.linalg.solve(factor.T, a), atol=1e-5)


def test_a_file_with_complex_constants(tmp_path):
    def function(z):
        return z * np.complex64([1j, 2 - 1e-9j, 3]) + jnp.full(3, 0.5j)

    (path := tmp_path / "model.mlir").write_text(jax.jit(function).lower(z := waves(3)).as_text())
    assert_same(stepwell.compile(path)(z), function(z))
