"""TFLite files, against the TFLite interpreter."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers

import stepwell
from stepwell.errors import InputError, UnsupportedError

SHAPE = (2, 33, 29, 3)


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
    results = np.array(stepwell.compile(path, (x,))(x), int)
    np.testing.assert_array_equal(results, interpreted(path, x, OpResolverType.BUILTIN_REF))
    np.testing.assert_allclose(results, interpreted(path, x), atol=1, rtol=0)


def saved(folder, function, shape):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec(shape))
    (folder / "m.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert())
    return folder / "m.tflite"


def test_operators_that_the_converter_gets_wrong(tmp_path):
    def function(x):
        whole, nearest = tf.cast(x * 9, tf.int32), tf.compat.v1.image.resize_nearest_neighbor
        casts = [whole, tf.cast(whole, tf.uint8), tf.cast(tf.cast(whole, tf.uint8), tf.int64), tf.cast(x > 0, tf.int32)]
        resized = [nearest(x, (6, 10)), nearest(x, (10, 3)), nearest(x, (5, 9), align_corners=True)]
        return [*casts, *resized, tf.round(x), tf.nn.gelu(x), tf.nn.log_softmax(x * 400)]

    path, x = saved(tmp_path, function, (None, 3, 5, 2)), np.arange(-30, 30, dtype=np.float32).reshape(2, 3, 5, 2) / 4
    for actual, expected in zip(stepwell.compile(path)(x), interpreted(path, x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0, strict=True)
    with pytest.raises(UnsupportedError, match="FLOOR_MOD"):
        stepwell.compile(saved(tmp_path, lambda x: x % 1.5, [5]))


def test_an_operator_that_tosa_lacks_is_named(tmp_path):
    with pytest.raises(UnsupportedError, match=r"m\.tflite.*tfl\.unique"):
        stepwell.compile(saved(tmp_path, lambda x: tf.unique(x)[0], [5]))


def test_a_file_of_another_kind(tmp_path):
    (tmp_path / "m.tflite").write_text("<html></html>")
    with pytest.raises(InputError, match="is not a TFLite model"):
        stepwell.compile(tmp_path / "m.tflite")
