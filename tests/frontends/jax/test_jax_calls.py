"""The ways of giving a JAX function to `stepwell.compile`, and of calling the result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax_helpers import assert_same, check, normal

import stepwell
from benchmarks import jax_models


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    weight: jax.Array
    name: str = dataclasses.field(metadata={"static": True})


def apply(layers, x, mode="sum", *, scale=None, unused=None):
    y = x @ layers["first"].weight + layers["rest"][0]
    return {"y": getattr(y, mode)(0) * scale, "layer": layers["first"], "nothing": None}


def test_pytrees_names_and_constants():
    layers, x = {"first": Layer(normal(3, 5), "a"), "rest": (normal(5), None, 2)}, normal(2, 3)
    program = stepwell.compile(apply, {"scale": 0.5, "unused": x, "x": x, "mode": "max", "layers": layers})
    expected = apply(layers, x, "max", scale=0.5)
    assert list(program.signature) == ["layers", "x", "mode", "scale", "unused"]
    assert_same(program(layers, x, unused=x), expected)
    assert_same(program(unused=x, x=np.asarray(x, np.float64), layers=layers, mode="max"), expected)
    for arguments, message in [
        ((layers, x, "sum"), "'mode' was compiled in as 'max'"),
        ((layers | {"first": Layer(normal(3, 5), "b")}, x), "'layers' must have the structure"),
        ((layers | {"rest": (normal(4), None, 2)}, x), r"layers\['rest'\]\[0\].* must have shape \(5,\)"),
        ((layers, x.astype("int32")), "'x' must have dtype float32"),
    ]:
        with pytest.raises(stepwell.InputError, match=message):
            program(*arguments, unused=x)
    with pytest.raises(stepwell.InputError, match="being traced"):
        jax.jit(lambda x: program(layers, x, unused=x))(x)


def test_kinds_of_function():
    x, jitted = normal(3), jax.jit(lambda x, n: jnp.tile(x, n), static_argnums=1)
    assert_same(stepwell.compile(functools.partial(jitted, n=2), np.asarray(x))(x), jitted(x, 2))
    assert_same(stepwell.compile(lambda *xs: xs, jax.ShapeDtypeStruct([3], "float32"))(x), (x,))
    check(lambda: jnp.arange(3))


def test_weights_stay_out_of_the_ir_and_are_kept_once():
    weight, half = np.array(normal(64, 64)), normal(40, 64).astype("bfloat16")
    inner = jax.jit(lambda x: x @ weight)

    def function(x):
        return inner(x @ weight) @ half.T.astype("float32")

    assert str(stepwell.lower(function, normal(2, 64), to="input")).count("stepwell.weight") == 1
    check(function, normal(2, 64))


def test_results_are_not_copied_or_narrowed():
    kind = stepwell.runtime.arrays.JAX
    for dtype in ("float32", "bfloat16", "int64"):
        memory = kind.empty((5, 7), dtype)
        result = kind.finish(memory)
        assert (result.dtype, result.unsafe_buffer_pointer()) == (dtype, kind.address(memory))
        assert kind.address(kind.dense(result, "x")) == kind.address(memory)


def test_symbolic_shapes():
    def function(x, y, *, key):
        pairs = x.reshape(-1, 2, x.shape[1]).sum(1) + y
        image = x[None, :, :, None]
        return (
            jax.nn.softmax(pairs @ y.T) / y.shape[0],
            (jnp.concatenate([x, y])[1:-1:2], jnp.pad(y, 1), jnp.cumsum(x, 0), jnp.sort(x, 0), lax.top_k(x, 2)),
            lax.conv_general_dilated(image, normal(3, 3, 1, 2), (2, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")),
            lax.reduce_window(x, -np.inf, lax.max, (2, 2), (2, 1), "SAME"),
            lax.scan(lambda total, row: (total + row, total), y[0], x),
            (x[jnp.arange(y.shape[0]) * 2], y.at[:, 1].add(1), jax.random.uniform(key, y.shape), x.argmax(0)),
            jax.grad(lambda x: (x[::2, 1:] ** 2).mean())(x),
        )

    b, n = export.symbolic_shape("b, n", constraints=["n >= 3"])
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((2 * b, n), (b, n))]
    key = jax.random.key(1)
    exported = export.deserialize(export.export(jax.jit(function))(*specs, key=key).serialize())
    program = stepwell.compile(exported)
    assert [spec.shape for spec in program.signature.inputs] == [("2*b", "n"), ("b", "n"), (2,)]
    for rows, columns in ((1, 3), (5, 19)):
        x, y = normal(2 * rows, columns), normal(rows, columns)
        assert_same(program(x, y, key=key), jax.jit(function)(x, y, key=key))
    for shapes in ([(5, 3), (2, 3)], [(4, 3), (3, 3)], [(4, 3), (2, 4)], [(4, 2), (2, 2)], [(0, 3), (0, 3)]):
        with pytest.raises(stepwell.InputError):
            program(*(normal(*shape) for shape in shapes), key=key)


def test_an_example_fixes_the_shapes_of_an_artifact():
    exported = export.export(jax.jit(jnp.sin))(jax.ShapeDtypeStruct(export.symbolic_shape("b"), "float32"))
    assert stepwell.compile(exported, normal(3)).signature.outputs[0].shape == (3,)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.prod(x * 1j), r"stablehlo\.reduce at .*test_jax_calls.py:\d+ combines complex numbers"),
        (lambda x: jnp.linalg.eigh(x), r"custom_call @lapack_ssyevd\w* at .*test_jax_calls.py:\d+"),
        (lambda x: x.astype(jnp.float8_e5m2), r"test_jax_calls.py:\d+ has the type tensor<.*f8E5M2>"),
        (lambda x: jax.pure_callback(np.sin, x[0], x[0]), "callback"),
    ],
)
def test_what_cannot_be_compiled_is_named(function, message):
    with pytest.raises(stepwell.UnsupportedError, match=message):
        stepwell.compile(function, normal(4, 4))


def test_bad_arguments():
    with pytest.raises(stepwell.CompileError, match="could not trace"):
        stepwell.compile(lambda x: x if x[0] > 0 else -x, normal(3))
    with pytest.raises(stepwell.InputError, match="missing a required argument: 'y'"):
        stepwell.compile(lambda x, y: x, normal(3))
    with pytest.raises(stepwell.InputError, match="needs example_inputs"):
        stepwell.compile(jax.jit(jnp.sin))


def families(model, inputs):
    return [launch.kernel.rpartition("_")[0] for launch in check(model, *inputs)._artifact.main.launches]


def test_a_convolution_takes_its_norm_and_activation():
    found = families(*jax_models.resnet18(side=33, widths=(16, 32)))
    assert found == ["contraction", "window", *["contraction"] * 3, "reduction", "contraction"]


def test_strides_over_open_sizes_need_no_measuring():
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("1, n, n, 3"), "float32")
    text = str(stepwell.lower(jax_models.resnet18(widths=(16, 32))[0], spec))
    assert "stepwell.measure" not in text and text.count("stepwell.check") <= 4


def test_softmax_and_norms_are_one_kernel_each():
    attention = [*["contraction"] * 3, "attention", "contraction", "rows"]
    found = families(*jax_models.encoder(depth=1, width=64, heads=2, words=50))
    assert found == ["elementwise", "rows", *attention, "contraction", "contraction", "rows"]
