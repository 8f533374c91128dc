import collections
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import stepwell
from stepwell import InputError, UnsupportedError


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_matches(actual, expected):
    tf.nest.assert_same_structure(actual, expected)
    for number, (got, want) in enumerate(zip(tf.nest.flatten(actual), tf.nest.flatten(expected))):
        if want is None:
            assert got is None
            continue
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), number
        if want.dtype.kind == "f":
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * scale, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"result {number}")


def windows(x):
    weight = tf.constant(normal(3, 2, 4, 6, seed=1))
    return [
        tf.nn.conv2d(x, weight, 2, "SAME"),
        tf.nn.conv2d(x, weight, 1, "SAME", dilations=2),
        tf.nn.depthwise_conv2d(x, weight[..., :2], [1, 2, 2, 1], "SAME"),
        tf.nn.conv2d_transpose(x, tf.transpose(weight, [0, 1, 3, 2]), [2, 13, 16, 6], 2, "SAME"),
        tf.nn.max_pool2d(x, 3, 2, "SAME"),
        tf.nn.avg_pool2d(x, 3, 2, "SAME"),
        tf.image.resize(x, (9, 5)),
        tf.pad(x, [[0, 0], [2, 1], [0, 3], [0, 0]], "REFLECT"),
    ]


def arithmetic(x):
    whole, halves = tf.cast(x * 20, tf.int32), tf.round(x * 4) / 2
    return [
        whole // 7,
        whole // -7,
        whole % -7,
        tf.truncatediv(whole, 7),
        halves // 0.75,
        halves % -0.75,
        tf.round(halves),
        tf.math.divide_no_nan(x, halves),
        tf.cast(tf.abs(whole), tf.uint8) * 9,
        tf.nn.gelu(x),
        tf.math.softplus(x),
        tf.math.asinh(x),
        tf.math.cosh(x),
        tf.sigmoid(x),
        tf.nn.log_softmax(x),
    ]


def indexing(x):
    order = tf.argsort(x, 1)
    return [
        tf.gather(x, [3, 0, 3], axis=2),
        tf.gather(x, order[:, :, 0, 0], batch_dims=1),
        tf.gather_nd(x, [[1, 2], [0, 6]]),
        tf.one_hot(order[0, :, 0, 0] - 1, 4),
        tf.tensor_scatter_nd_add(x, [[1], [1]], x),
        tf.math.unsorted_segment_sum(x[0], [0, 2, 2, -1, 1, 0, 0], 3),
        x[::-1, 1:-1:2, tf.newaxis, -3:],
        tf.argmax(x, 2),
        *tf.math.top_k(x, 2),
        tf.cumsum(x, 1, exclusive=True, reverse=True),
    ]


def control_flow(x):
    total = tf.zeros_like(x[0])
    for number in tf.range(5):
        if tf.reduce_sum(x[number % 2]) > 0:
            total += x[0]
        else:
            total *= x[1]
    return total, tf.scan(lambda a, b: a * 0.5 + b, x[0]), tf.map_fn(tf.reduce_max, x)


@pytest.mark.parametrize("function", [windows, arithmetic, indexing, control_flow])
def test_operators_keep_tensorflows_semantics(function):
    x = tf.constant(normal(2, 7, 8, 4))
    expected = function(x)
    for level in (0, 2):
        assert_matches(stepwell.compile(function, (x,), opt_level=level)(x), expected)


def test_structures_constants_and_kinds():
    Pair = collections.namedtuple("Pair", "low high")
    order = tf.constant([1, 0])

    @tf.function
    def function(batch, scale, unused):
        return {"pair": Pair(tf.transpose(batch["x"], order) * scale, batch["more"][1]), "nothing": None}

    batch, unused = {"x": normal(2, 3), "more": [normal(1), np.arange(3)]}, normal(2)
    program = stepwell.compile(function, (batch, 2.0, unused))
    assert list(program.signature) == ["batch", "scale", "unused"]
    result = program(batch, unused=unused)
    assert_matches(result, function(batch, 2.0, unused))
    assert isinstance(result["pair"].low, np.ndarray)
    assert isinstance(program(tf.nest.map_structure(tf.constant, batch), 2.0, unused)["pair"].low, tf.Tensor)
    with pytest.raises(InputError, match="compiled in as 2"):
        program(batch, 3.0, unused)
    with pytest.raises(InputError, match="must hold exactly"):
        program({"x": batch["x"]}, 2.0, unused)


def test_stated_inputs():
    x = tf.constant(normal(2, 3), tf.float32)
    fixed = tf.function(lambda x: tf.cast(x, tf.bfloat16), input_signature=[tf.TensorSpec((2, 3))])
    half = stepwell.compile(fixed)(x)
    assert_matches(half, fixed(x))
    assert_matches(stepwell.compile(lambda x: -x, (half,))(half), -half)
    concrete = tf.function(lambda x, power: x**power).get_concrete_function(tf.TensorSpec((None, 3)), 2)
    assert_matches(stepwell.compile(concrete, (x,))(x), x**2)
    with pytest.raises(InputError, match=r"'x' has the open shape \(None, 3\).*example_inputs"):
        stepwell.compile(concrete)


def test_variables_are_a_snapshot_and_assigned_ones_are_state():
    weight, total, calls = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0]), tf.Variable(10)

    @tf.function
    def step(x):
        y = x * weight
        return calls.assign_add(1), total.assign_add(y)

    x = np.float32([3, 4])
    program = stepwell.compile(step, (x,))
    weight.assign([0.0, 0.0])
    program(x)
    assert_matches(program(x), (np.int32(12), np.float32([6, 16])))
    assert (calls.numpy(), total.numpy().tolist()) == (10, [0, 0])


@pytest.fixture(scope="module")
def network():
    keras.utils.set_random_seed(0)
    image, tokens = keras.Input((9, 8, 3), name="image"), keras.Input((5,), dtype="int32", name="tokens")
    seen = layers.BatchNormalization(moving_mean_initializer="random_normal")(layers.Conv2D(8, 3, 2, "same")(image))
    read = layers.Embedding(20, 8)(tokens)
    read = layers.LayerNormalization()(read + layers.MultiHeadAttention(2, 4)(read, read))
    both = layers.Dropout(0.5)(layers.GlobalAveragePooling2D()(layers.ReLU()(seen)) + layers.LSTM(8)(read))
    model = keras.Model({"tokens": tokens, "image": image}, {"scores": layers.Dense(3, "softmax")(both), "both": both})
    inputs = {"tokens": np.arange(10, dtype=np.int32).reshape(2, 5), "image": normal(2, 9, 8, 3)}
    return model, inputs, model(inputs)


def test_keras_model_with_dicts(network):
    model, inputs, expected = network
    assert_matches(stepwell.compile(model, inputs)(**inputs), expected)
    with pytest.raises(InputError, match="open shape"):
        stepwell.compile(model)


def test_other_keras_models(tmp_path):
    class Scaled(keras.Model):
        def call(self, x, factor, training=True):
            return x * (0 if training else factor)

    x, (a, b) = normal(2, 3), (keras.Input((3,), batch_size=2, name=name) for name in "ba")
    difference, scaled = keras.Model([a, b], a - b), Scaled()
    assert_matches(stepwell.compile(difference)(x, 3 * x), x - 3 * x)
    assert_matches(stepwell.compile(difference, ([x, x],))([x, 3 * x]), x - 3 * x)
    scaled(x, factor=2)
    assert_matches(stepwell.compile(scaled, {"x": x, "factor": 2})(x), 2 * x)
    sequential = keras.Sequential([layers.Dense(2)])
    with pytest.raises(InputError, match="no weights yet"):
        stepwell.compile(sequential, (x,))
    expected = sequential(x)
    sequential.save(tmp_path / "model.keras")
    path = (tmp_path / "model.keras").rename(tmp_path / "modèle 1.KERAS")
    assert_matches(stepwell.compile(path, (x,))(x), expected)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module = tf.Module()
    module.weight, module.order = tf.Variable(normal(3, 4)), tf.constant([1, 0])
    module.serve = tf.function(
        lambda x: {"y": tf.transpose(x @ module.weight, module.order)}, input_signature=[tf.TensorSpec((None, 3))]
    )
    folder = tmp_path_factory.mktemp("saved") / "modèle v1.0"
    tf.saved_model.save(module, str(folder), signatures=module.serve)
    return folder, module.serve


def test_saved_model(saved):
    (folder, serve), x = saved, normal(2, 3)
    loaded = tf.saved_model.load(str(folder))
    for source in (folder, loaded, loaded.serve):
        assert_matches(stepwell.compile(source, (x,))(x=x), serve(x))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("saved_model.pb", None, "has no saved_model.pb"),
        ("saved_model.pb", b"", "is empty"),
        ("saved_model.pb", b"\x0a\xff not a graph", "not a valid SavedModel"),
        ("variables/variables.index", None, "not a valid SavedModel"),
        ("variables/variables.data-00000-of-00001", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_bad_saved_models(saved, tmp_path, file, content, message):
    folder = shutil.copytree(saved[0], tmp_path / "broken")
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        stepwell.compile(folder, (normal(2, 3),))


def strings(x):
    return tf.strings.length(tf.as_string(x))


def reshaped_by_data(x):
    return tf.reshape(x, tf.cast(x[:1], tf.int32))


def positions(x):
    return tf.where(x > 0)


def noise(x):
    return x + tf.random.uniform((3,))


def ragged(x):
    return tf.RaggedTensor.from_row_lengths(x, [1, 2])


@pytest.mark.parametrize(
    ("function", "message"),
    [(strings, "AsString"), (reshaped_by_data, "Reshape"), (positions, "Where"), (noise, "Random"), (ragged, "Ragged")],
)
def test_what_cannot_be_compiled_is_named(function, message):
    with pytest.raises(UnsupportedError, match=message):
        stepwell.compile(function, (tf.ones(3),))


def test_locations_name_nodes_and_nothing_inside_tensorflow():
    inner = tf.function(lambda x: tf.math.erf(x, name="Bell"))
    text = str(stepwell.lower(lambda x: inner(x) + 1, (tf.ones(3),), to="input"))
    assert 'loc("Bell")' in text
    assert "PartitionedCall" not in text and "/tensorflow/python/" not in text


def test_complex_numbers_and_transforms():
    def function(x, z):
        return tf.abs(tf.signal.stft(x, 32, 8)), tf.signal.ifft(z * tf.math.conj(z[::-1]) + 1j)

    x = tf.random.stateless_normal((2, 100), (0, 0))
    inputs = x, tf.complex(x, x[::-1])
    for got, want in zip(stepwell.compile(function, inputs)(*inputs), function(*inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4, strict=True)
