"""Comparing with JAX."""

import jax
import numpy as np

import stepwell

TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}  # of the largest expected value


def normal(*shape, seed=0, dtype=np.float32):
    return jax.device_put(np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    failures = []
    for (path, want), got in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual)):
        name = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype, type(got)) == (want.shape, want.dtype, type(want)), name
        if jax.dtypes.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = jax.random.key_data(got), jax.random.key_data(want)
        if want.dtype.kind == "c":
            got, want = (np.stack([np.real(array), np.imag(array)]) for array in (got, want))
        if tolerance := TOLERANCES.get(want.dtype.name):
            got, want = np.asarray(got).astype(float), np.asarray(want).astype(float)
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            is_same = np.allclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            is_same = np.array_equal(got, want)
        if not is_same:
            failures.append(f"{name} is\n{got}\nand not\n{want}")
    assert not failures, "\n".join(failures)


def check(function, *inputs, levels=(2,)):
    """Compare with `jax.jit`, and return the last program."""
    function = jax.jit(function)
    expected = function(*inputs)
    for level in levels:
        program = stepwell.compile(function, inputs, opt_level=level)
        assert_same(program(*inputs), expected)
    return program
