"""Keras models at batch 1, with seeded random weights."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

TOKENS = 128


def _positive():
    return keras.initializers.RandomUniform(0.5, 1.5)


def _dense(x, width, activation=None):
    return layers.Dense(width, activation, bias_initializer="random_normal")(x)


def _normed_convolution(x, width, size, stride=1):
    norm = layers.BatchNormalization(
        beta_initializer="random_normal",
        gamma_initializer=_positive(),
        moving_mean_initializer="random_normal",
        moving_variance_initializer=_positive(),
    )
    return norm(layers.Conv2D(width, size, stride, "same", use_bias=False)(x))


def _layer_norm(x):
    return layers.LayerNormalization(epsilon=1e-12, beta_initializer="random_normal", gamma_initializer=_positive())(x)


def resnet18(side=224, widths=(64, 64, 64, 128, 128, 256, 256, 512, 512)):
    keras.utils.set_random_seed(0)
    image = keras.Input((side, side, 3), batch_size=1, name="image")
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(_normed_convolution(image, widths[0], 7, 2)))
    for before, width in itertools.pairwise(widths):
        stride = width // before
        shortcut = _normed_convolution(x, width, 1, stride) if stride > 1 else x
        x = layers.ReLU()(_normed_convolution(x, width, 3, stride))
        x = layers.ReLU()(_normed_convolution(x, width, 3) + shortcut)
    model = keras.Model(image, _dense(layers.GlobalAveragePooling2D()(x), 1000))
    return model, (tf.random.normal((1, side, side, 3)),)


def encoder(depth=6, width=384, heads=12, words=30522):
    """Of the size of MiniLM."""
    keras.utils.set_random_seed(0)
    ids, positions = (keras.Input((TOKENS,), 1, "int32", name=name) for name in ("ids", "positions"))
    mask = keras.Input((1, TOKENS), 1, "bool", name="mask")
    x = _layer_norm(layers.Embedding(words, width)(ids) + layers.Embedding(TOKENS, width)(positions))
    for _ in range(depth):
        attention = layers.MultiHeadAttention(heads, width // heads, bias_initializer="random_normal")
        x = _layer_norm(x + attention(x, x, attention_mask=mask))
        x = _layer_norm(x + _dense(_dense(x, 4 * width, "gelu"), width))
    counted = np.arange(TOKENS, dtype=np.int32)[None]
    inputs = (
        np.random.default_rng(0).integers(words, size=(1, TOKENS), dtype=np.int32),
        counted,
        counted[None] < TOKENS - 8,
    )
    return keras.Model([ids, positions, mask], x), tuple(map(tf.constant, inputs))


MODELS = {"keras-resnet18": resnet18, "keras-encoder": encoder}


def xla(source, inputs):
    jitted = tf.function(lambda *xs: source(list(xs) if xs[1:] else xs[0], training=False), jit_compile=True)
    return lambda: jitted(*inputs)  # on the CPU, it returns when the result is ready
