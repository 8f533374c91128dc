"""Models in plain JAX at batch 1, closed over seeded random weights."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

TOKENS = 128


class _Layers:
    """Each method draws a layer's weights, and returns the layer."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def normal(self, *shape, scale=1.0):
        return jax.device_put(self.random.standard_normal(shape, np.float32) * np.float32(scale))

    def positive(self, size):
        return jax.device_put(self.random.uniform(0.5, 1.5, size).astype(np.float32))

    def dense(self, inputs, outputs):
        weight, bias = self.normal(inputs, outputs, scale=inputs**-0.5), self.normal(outputs, scale=0.1)
        return lambda x: x @ weight + bias

    def normed_convolution(self, inputs, outputs, size, stride=1):
        kernel = self.normal(size, size, inputs, outputs, scale=(size * size * inputs) ** -0.5)
        mean, shift = (self.normal(outputs, scale=0.1) for _ in range(2))
        variance, scale = self.positive(outputs), self.positive(outputs)

        def apply(x):
            edges, layout = [(size // 2, size // 2)] * 2, ("NHWC", "HWIO", "NHWC")
            x = lax.conv_general_dilated(x, kernel, (stride, stride), edges, dimension_numbers=layout)
            return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + shift

        return apply

    def residual_block(self, inputs, outputs):
        stride = outputs // inputs
        first, second = (
            self.normed_convolution(inputs, outputs, 3, stride),
            self.normed_convolution(outputs, outputs, 3),
        )
        shortcut = self.normed_convolution(inputs, outputs, 1, stride) if stride > 1 else lambda x: x
        return lambda x: jax.nn.relu(second(jax.nn.relu(first(x))) + shortcut(x))

    def layer_norm(self, width):
        scale, shift = self.positive(width), self.normal(width, scale=0.1)

        def apply(x):
            centered = x - x.mean(-1, keepdims=True)
            return centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + 1e-12) * scale + shift

        return apply

    def encoder_block(self, width, heads):
        query, key, value, merge = (self.dense(width, width) for _ in range(4))
        up, down = self.dense(width, 4 * width), self.dense(4 * width, width)
        first_norm, second_norm = self.layer_norm(width), self.layer_norm(width)

        def apply(x, mask):
            q, k, v = (project(x).reshape(*x.shape[:2], heads, -1) for project in (query, key, value))
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (width // heads) ** -0.5
            shares = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -1e30))
            x = first_norm(x + merge(jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)))
            return second_norm(x + down(jax.nn.gelu(up(x), approximate=False)))

        return apply


def resnet18(side=224, widths=(64, 64, 64, 128, 128, 256, 256, 512, 512)):
    layers = _Layers()
    stem, head = layers.normed_convolution(3, widths[0], 7, 2), layers.dense(widths[-1], 1000)
    blocks = list(map(layers.residual_block, widths, widths[1:]))

    def model(image):
        edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = lax.reduce_window(jax.nn.relu(stem(image)), -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
        for block in blocks:
            x = block(x)
        return head(x.mean((1, 2)))

    return model, (layers.normal(1, side, side, 3),)


def encoder(depth=6, width=384, heads=12, words=30522):
    """Of the size of MiniLM."""
    layers = _Layers()
    table, positions, norm = layers.normal(words, width), layers.normal(TOKENS, width), layers.layer_norm(width)
    blocks = [layers.encoder_block(width, heads) for _ in range(depth)]

    def model(ids, mask):
        x = norm(table[ids] + positions)
        for block in blocks:
            x = block(x, mask)
        return x

    return model, (jnp.array(layers.random.integers(words, size=(1, TOKENS))), jnp.arange(TOKENS)[None] < TOKENS - 8)


MODELS = {"jax-resnet18": resnet18, "jax-encoder": encoder}


def xla(source, inputs):
    jitted = jax.jit(source)
    return lambda: jitted(*inputs).block_until_ready()
