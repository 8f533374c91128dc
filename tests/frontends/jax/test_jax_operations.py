"""StableHLO's operations, as JAX writes and runs them. Each test is one program."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jax_helpers import check, normal

BOTH = (0, 2)
EDGES = np.array([0.0, -0.0, 0.5, -1.5, 2.5, 300.7, -3e9, 5e9, np.inf, -np.inf, np.nan], np.float32)


def by_name(module, names, *arguments):
    return {name: getattr(module, name)(*arguments) for name in names.split()}


def test_elementwise_floats():
    def function(x, y, edges):
        unit = jnp.tanh(x)
        return (
            by_name(jnp, "exp expm1 sin cos tan sinh cosh arctan arcsinh cbrt square", x),
            by_name(jnp, "log log1p sqrt arccosh", 1.5 + abs(x)),
            by_name(jnp, "arcsin arccos arctanh", unit * 0.9),
            by_name(jnp, "floor ceil round sign signbit isfinite isnan", edges),
            by_name(jnp, "arctan2 logaddexp fmod hypot nextafter", x, y),
            by_name(jnp, "maximum minimum less not_equal", edges, edges[::-1]),
            by_name(jax.nn, "relu gelu sigmoid softplus elu softmax log_softmax standardize", x),
            by_name(special, "erf erfc erfinv gammaln", unit * 0.9),
            (lax.round(edges), jnp.clip(edges, -1, 2), 1 / jnp.maximum(edges, 0), abs(x) ** y, x**3),
            (lax.reduce_precision(edges, 5, 3), lax.reduce_precision(x * 1e-4, 5, 10)),
            [edges.astype(dtype) for dtype in ("int8", "uint8", "int32", "uint32", bool, "float16", "bfloat16")],
        )

    check(function, normal(3, 19), normal(3, 19, seed=1), jnp.array(EDGES))


def test_integers_and_bits():
    def function(a, b):
        results = []
        for dtype in ("int32", "uint8"):
            x, y = a.astype(dtype), b.astype(dtype)
            names = "div rem max lt shift_left shift_right_logical shift_right_arithmetic bitwise_xor"
            results += [by_name(lax, names, x, y), by_name(lax, "clz population_count sign", x), x.astype("float32")]
        parts, flags = lax.bitcast_convert_type(a, "uint8"), (a > 0, b > 0)
        joined = lax.bitcast_convert_type(parts[:, :2], "int16")
        return results, a // b, a ** abs(b % 4), parts, joined, by_name(jnp, "add multiply maximum less", *flags)

    a = jnp.array([7, -7, -(2**31), 2**31 - 1, 0, 200, -1, 5, 9], "int32")
    check(function, a, jnp.array([2, 2, -1, 0, 0, 33, 31, -3, 8], "int32"), levels=BOTH)


def test_views_products_and_reductions():
    def function(x, y):
        small, half = (x * 20).astype("int8"), x.astype("bfloat16")
        return (
            (x.transpose(2, 0, 1)[::2, 1:, ::-1], jnp.tile(y, (2, 1)), jnp.concatenate([x, x[:, :0], x[:, :2]], 1)),
            lax.pad(x, y[0, 0], [(1, -1, 0), (-2, 3, 2), (0, 0, 1)]),
            (lax.pad(x, 2.0, [(0, 0, 0), (-1, 2, 0), (3, -2, 0)]), jnp.tril(y), jnp.pad(y, 2, "reflect")),
            (x @ y, jnp.einsum("abc,dbc->bda", x, x), jnp.outer(y[0], y[1]), x[:, :0].sum(1)),
            (jnp.einsum("abc,abd->cd", small, small, preferred_element_type="int32"), (y > 0) @ (y.T > 1)),
            by_name(jnp, "sum prod max argmax argmin var", x, 1),
            (jnp.any(x > 1, (0, 2)), jnp.all(x > -2), small.astype("uint8").max(0), half.sum(2)),
            half * np.arange(7).astype(half.dtype) / np.linspace(1, 2, 105).reshape(x.shape).astype(half.dtype),
            lax.reduce(x, y[0, 0], lambda a, b: jnp.maximum(abs(a), abs(b)), [0, 2]),
            lax.optimization_barrier((x, y)),
        )

    check(function, normal(3, 5, 7), normal(7, 4), levels=BOTH)


def test_convolutions_and_their_gradients():
    def convolve(x, w):
        last = ("NHWC", "HWIO", "NHWC")
        return (
            lax.conv_general_dilated(x, w, (2, 1), "SAME", dimension_numbers=last),
            lax.conv_general_dilated(x, w[:, :, :2], (1, 2), [(2, -1), (0, 3)], (2, 1), (1, 2), last, 2),
            lax.conv(x[:, :4, 0], w[0].T, (1,), "VALID"),
        )

    def function(x, w):
        return convolve(x, w), jax.grad(lambda *a: sum((y * y).sum() for y in convolve(*a)), (0, 1))(x, w)

    check(function, normal(2, 7, 9, 4), normal(3, 2, 4, 6))


def test_windows_and_running_totals():
    def pools(x):
        return (
            lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2), (1, 2, 1), "SAME"),
            lax.reduce_window(x, 0.0, lax.add, (2, 2, 3), (1, 1, 2), [(0, 0), (1, 2), (1, 0)], (1, 2, 1), (1, 1, 2)),
        )

    def function(x):
        return (
            pools(x),
            jax.grad(lambda x: sum((y * y).sum() for y in pools(x)))(x),
            jax.jvp(lambda x: pools(x)[0], [x], [x * x]),
            by_name(lax, "cumsum cumprod cummax cumlogsumexp", x, 1),
            by_name(lax, "cumsum cummin cumlogsumexp", x, 2, True),
            jnp.cumsum(x > 0),
        )

    check(function, normal(3, 7, 9))


def test_running_totals_are_not_quadratic():
    assert check(jnp.cumsum, jnp.ones(2**21, "int32")).signature.outputs[0].shape == (2**21,)


def test_indices_out_of_range():
    def function(x, i):
        rows, column = x[:, 0][i] * 2, x[0, :, 0]
        windows = lax.ScatterDimensionNumbers((1,), (), (0,))
        return (
            [x.at[i].get(mode=mode) for mode in ("clip", "fill")],
            (x[:, i, i], x[i.astype("uint8")], jnp.take_along_axis(x[:, 0], i[:5, None] % 3, 1)),
            [lax.dynamic_slice(x, (i[n], i[1], 1), (2, 3, 2)) for n in (0, 3, 4)],
            [lax.dynamic_update_slice(x, -x[:2, :n, :2], (i[3], i[0], 1)) for n in (3, 7)],
            lax.dynamic_update_index_in_dim(x, x[:, 0], i[2], 1),
            by_name(x[:, 0].at[i], "add multiply min max subtract", rows),
            (x.at[:, i[2:], 1].set(7), x.at[i, i].apply(jnp.sin), (x > 0).at[i].max(True)),
            lax.scatter_add(column, i[:, None], rows, windows),
            jax.vmap(lambda row, j: (row[j], row.at[j].add(1), lax.dynamic_slice_in_dim(row, j, 2)))(x, i[:5]),
            jax.grad(lambda x: (x[i, 1:4] ** 2).sum())(x),
        )

    check(function, normal(5, 7, 3), jnp.array([1, 1, 4, 9, -2, -30], "int32"))


def test_sorting():
    def function(x, edges):
        coarse = (x * 2).astype("int32")
        return (
            (
                jnp.sort(x, 0),
                jnp.argsort(coarse, descending=True),
                jnp.argsort(edges),
                jnp.sort(coarse.astype("uint32")),
            ),
            lax.sort((coarse > 0, coarse, x), num_keys=2),
            (lax.top_k(coarse, 3), lax.top_k(edges, 9), jnp.median(x, 1), jnp.searchsorted(jnp.sort(x[0]), x[1])),
            lax.approx_min_k(x, 2, 0),
            jax.grad(lambda x: (jnp.sort(x) * jnp.arange(13)).sum())(x),
        )

    check(function, normal(5, 13), jnp.array(EDGES))


def test_control_flow():
    weight = normal(37, 37) / 6

    def recur(x):
        return lax.scan(lambda h, row: (jnp.tanh(h @ weight + row), h.sum()), x[0], x)

    def function(x, n):
        branches = [jnp.sin, lambda v: v * n, lambda v: v]
        return (
            recur(x),
            jax.grad(lambda x: recur(x)[1].sum())(x),
            lax.while_loop(lambda s: s[0] < 100, lambda s: (s[0] * n, s[2], s[1] + 1), (1, x, -x)),
            [lax.switch(n + shift, branches, x) for shift in (-9, -2, 5)],
            lax.fori_loop(0, n, lambda i, v: lax.cond(i % 2 == 0, jnp.cos, jnp.negative, v), x),
        )

    check(function, normal(5, 37), jnp.int32(3), levels=BOTH)


def test_random_numbers_have_the_bits_of_jax():
    def function(key, raw):
        first, second = jax.random.split(key)
        return (
            (second, jax.random.fold_in(raw, 5), jax.random.bits(first, (3, 5), "uint8")),
            (jax.random.normal(first, (7,)), jax.random.randint(raw, (9,), -5, 1000), jax.random.permutation(key, 11)),
        )

    check(function, jax.random.key(7), jax.random.PRNGKey(3))


def test_bit_generators():
    def function(state):
        return [
            lax.rng_bit_generator(state, shape, dtype, algorithm)
            for algorithm in (lax.RandomAlgorithm.RNG_DEFAULT, lax.RandomAlgorithm.RNG_THREE_FRY)
            for shape, dtype in (((3, 5), "uint32"), ((3, 2, 4), "uint8"), ((3,), "uint64"))
        ]

    with jax.enable_x64(True):
        check(function, jnp.array([1, 2, 2**32 - 2, 2**32 - 1], "uint32"))


def test_wide_types():
    def function(x, n):
        return jnp.exp(x).sum(0), (x * 1e19).astype("uint64"), jnp.sort(n.astype("uint64")), n // 7, jnp.argsort(x)

    with jax.enable_x64(True):
        check(function, normal(3, 5, dtype=np.float64), jnp.array([2**62, -5, 3]))
