"""TFLite files, against the TFLite interpreter."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers

import stepwell
from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.mlir.tflite_file import packed, schema

SHAPE = (2, 33, 29, 3)
WEIGHT = np.random.default_rng(0).normal(0, 0.3, (20, 12)).astype(np.float32)


@pytest.fixture(scope="module")
def network():
    keras.utils.set_random_seed(0)
    clipped = {"activation": "relu6", "bias_initializer": "random_normal"}
    image = keras.Input(SHAPE[1:], name="image")
    x = layers.Conv2D(16, 3, 2, "same", **clipped)(image)
    for stride in (1, 2):
        y = layers.DepthwiseConv2D(3, stride, "same", **clipped)(layers.Conv2D(40, 1, **clipped)(x))
        y = layers.Conv2D(16, 1)(y)
        x = x + y if stride == 1 else y
    x = layers.AveragePooling2D(3, 2, "same")(layers.MaxPool2D(2, 1, "same")(x))
    x = layers.Dense(10, kernel_initializer=keras.initializers.RandomNormal(0, 8))(layers.GlobalAveragePooling2D()(x))
    return keras.Model(image, [layers.Softmax()(x), x])


def interpreted(path, x, kernels=OpResolverType.AUTO):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, x)
    interpreter.invoke()
    return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]


def test_a_float_network_with_an_open_batch(tmp_path, network):
    path, x = tmp_path / "mon modèle.TFLITE", np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(network).convert())
    program = stepwell.compile(path)
    for batch in (x, x[:1]):
        np.testing.assert_allclose(program(image=batch), interpreted(path, batch), atol=1e-4, rtol=0)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="TFLITE is truncated"):
        stepwell.compile(path)


def test_an_int8_network(tmp_path, network):
    path, random = tmp_path / "m.tflite", np.random.default_rng(0)
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([random.normal(size=SHAPE).astype(np.float32)] for _ in range(8))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
    x = random.normal(0, 30, SHAPE).clip(-128, 127).astype(np.int8)
    program = stepwell.compile(path, (x,))
    np.testing.assert_allclose(np.array(program(x), int), interpreted(path, x), atol=1, rtol=0)
    for batch in (x, *random.normal(0, 30, (100, *SHAPE)).clip(-128, 127).astype(np.int8)):
        np.testing.assert_array_equal(program(batch), interpreted(path, batch, OpResolverType.BUILTIN_REF))


def saved(folder, function, shape, **settings):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    vars(converter).update(settings)
    (folder / "m.tflite").write_bytes(converter.convert())
    return folder / "m.tflite"


def edited(path, change):
    """The same file, once `change` has been called on its model."""
    model = schema().ModelT.InitFromPackedBuf(path.read_bytes())
    change(model)
    path.write_bytes(packed(model))
    return path


def quantizing(shape):
    """The converter's settings for int8, with ranges that fit inputs from -1 to 1."""
    samples = np.random.default_rng(0).uniform(-1, 1, (4, *shape)).astype(np.float32)
    return {"optimizations": [tf.lite.Optimize.DEFAULT], "representative_dataset": lambda: ([x] for x in samples)}


@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.gelu])
def test_buffers_that_lie_after_the_flatbuffer(tmp_path, activation):
    def function(x):
        return activation(tf.transpose(tf.reshape(x @ WEIGHT + WEIGHT[0], [5, 3, 4]), [2, 0, 1]))

    path, x = saved(tmp_path, function, (5, 20), _experimental_use_buffer_offset=True), WEIGHT.T[:5]
    data = path.read_bytes()
    end = max(buffer.offset + buffer.size for buffer in schema().ModelT.InitFromPackedBuf(data).buffers)
    assert end > WEIGHT.nbytes
    np.testing.assert_allclose(stepwell.compile(path)(x), function(x), atol=1e-5)
    for length in (*range(8, end, 97), end - 1):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match="is truncated"):
            stepwell.compile(path)


def test_quantizing_saturates(tmp_path):
    """Values outside the range that was calibrated must not wrap around."""
    x = np.array([[-np.inf, -1e12, -40, -1.3, -0.4, 0.1, 0.7, 1.2, 2.5, 300, 1e12, np.inf]], np.float32)
    path = saved(tmp_path, lambda x: tf.reverse(x, [1]), x.shape, **quantizing(x.shape))
    np.testing.assert_allclose(stepwell.compile(path)(x), x[:, ::-1].clip(-1, 1), atol=0.06)
    path = saved(tmp_path, lambda x: tf.quantization.fake_quant_with_min_max_args(x, -0.5, 2.05), x.shape)
    np.testing.assert_allclose(stepwell.compile(path)(x), x.clip(-0.5, 2.05), atol=1e-6)


@pytest.mark.parametrize("pool", [tf.nn.avg_pool, tf.nn.max_pool])
def test_a_pool_keeps_its_fused_activation(tmp_path, pool):
    def fuse(model):
        model.subgraphs[0].operators[0].builtinOptions.fusedActivationFunction = schema().ActivationFunctionType.RELU6

    x = np.linspace(-12, 12, 60, dtype=np.float32).reshape(1, 6, 5, 2)
    path = edited(saved(tmp_path, lambda x: pool(x, 2, 1, "SAME"), x.shape), fuse)
    np.testing.assert_allclose(stepwell.compile(path)(x), tf.nn.relu6(pool(x, 2, 1, "SAME")), atol=1e-5)


@pytest.mark.parametrize(
    ("part", "fields", "error", "message"),
    [
        ("weight", {"buffer": 0}, InputError, "has no data"),
        ("weight", {"buffer": 99}, InputError, "its tables cannot be read"),
        ("weight", {"buffer": 0, "isVariable": True}, UnsupportedError, "is a variable"),
        ("weight", {"buffer": 0, "externalBuffer": 1}, UnsupportedError, "in another file"),
        ("weight", {"sparsity": schema().SparsityParametersT()}, UnsupportedError, "is sparse"),
        ("options", {"weightsFormat": 1}, UnsupportedError, "shuffled weights"),
        ("code", {"builtinCode": 32, "customCode": "ROUND"}, UnsupportedError, "the custom operator ROUND"),
    ],
)
def test_what_the_converter_would_misread_is_refused(tmp_path, part, fields, error, message):
    def change(model):
        (product,), tensors = model.subgraphs[0].operators, model.subgraphs[0].tensors
        parts = {"weight": tensors[product.inputs[1]], "options": product.builtinOptions}
        vars(parts.get(part, model.operatorCodes[0])).update(fields)

    with pytest.raises(error, match=message):
        stepwell.compile(edited(saved(tmp_path, lambda x: x @ WEIGHT, (5, 20)), change))


def test_operators_that_the_converter_gets_wrong(tmp_path):
    def function(x):
        whole, nearest = tf.cast(x * 9, tf.int32), tf.compat.v1.image.resize_nearest_neighbor
        casts = [whole, tf.cast(whole, tf.uint8), tf.cast(tf.cast(whole, tf.uint8), tf.int64), tf.cast(x > 0, tf.int32)]
        resized = [nearest(x, (6, 10)), nearest(x, (10, 3)), nearest(x, (5, 9), align_corners=True)]
        return [*casts, *resized, *tf.split(x, [1, -1, 2], -2), tf.round(x), tf.nn.gelu(x), tf.nn.log_softmax(x * 400)]

    path, x = saved(tmp_path, function, (None, 3, 5, 2)), np.arange(-30, 30, dtype=np.float32).reshape(2, 3, 5, 2) / 4
    for actual, expected in zip(stepwell.compile(path)(x), interpreted(path, x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0, strict=True)
    with pytest.raises(UnsupportedError, match="FLOOR_MOD"):
        stepwell.compile(saved(tmp_path, lambda x: x % 1.5, [5]))
    with pytest.raises(UnsupportedError, match="SPLIT_V of an open dimension"):
        stepwell.compile(saved(tmp_path, lambda x: tf.split(x, [-1, 2]), [None]))


def test_an_operator_that_tosa_lacks_is_named(tmp_path):
    with pytest.raises(UnsupportedError, match=r"m\.tflite.*tfl\.unique"):
        stepwell.compile(saved(tmp_path, lambda x: tf.unique(x)[0], [5]))


def test_a_file_of_another_kind(tmp_path):
    (tmp_path / "m.tflite").write_text("<html></html>")
    with pytest.raises(InputError, match="is not a TFLite model"):
        stepwell.compile(tmp_path / "m.tflite")
