"""The operators that ONNX Runtime's optimizers, quantizers and model builder write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_graph import Graph, assert_matches

import stepwell

OWN = {"domain": "com.microsoft"}
random = np.random.default_rng(0)


def noise(*shape, scale=1.0):
    return np.asarray(random.standard_normal(shape) * scale, np.float32)


def codes(*shape, dtype="int8"):
    """Of 7 bits, since ONNX Runtime's products saturate with more on some processors."""
    return np.asarray(random.integers(0, 64, shape) - 32 * (dtype == "int8"), dtype)


def check(write, tolerance=1e-5, opset=17, **inputs):
    graph = Graph(opset)
    outputs = write(graph, *(graph.input(name, x.dtype, *x.shape) for name, x in inputs.items()))
    model = graph.model(*outputs)
    assert_matches(program := stepwell.compile(model), model.SerializeToString(), [inputs], tolerance)
    return [launch.kernel.rpartition("_")[0] for launch in program._artifact.main.launches]


def test_activations_and_products():
    def write(g, x, image):
        bias, filters, matrix = noise(7), noise(4, 3, 3, 3), noise(7, 5)
        gelus = g.Gelu(x, **OWN), g.BiasGelu(x, bias, **OWN), g.FastGelu(x, bias, **OWN), g.QuickGelu(x, **OWN)
        convolutions = [
            g.FusedConv(image, filters, noise(4), noise(1, 4, 4, 3), activation="Relu", **OWN),
            g.FusedConv(image, filters, activation="Clip", activation_params=[0.0, 2.0], strides=[2, 1], **OWN),
            g.FusedConv(image, filters, activation="HardSigmoid", activation_params=[0.3, 0.4], **OWN),
        ]
        rows = g.Flatten(x, axis=2)
        return [
            *gelus,
            *convolutions,
            g.FusedGemm(rows, matrix, noise(5), activation="LeakyRelu", activation_alpha=0.3, beta=2.0, **OWN),
            g.FusedMatMul(x, x, alpha=0.5, transB=1, **OWN),
            g.FusedMatMul(x, x, transA=1, transBatchA=1, transBatchB=1, **OWN),
        ]

    check(write, x=noise(2, 3, 7), image=noise(1, 3, 6, 5))


def test_norms():
    def write(g, x, skip):
        weight, shift, bias = noise(10), noise(10), noise(10)
        return [
            g.SimplifiedLayerNormalization(x, weight, epsilon=0.1),
            *g.SkipLayerNormalization(x, skip, weight, shift, bias, results=4, **OWN)[::3],
            g.SkipLayerNormalization(x, noise(3, 10), weight, **OWN),
            *g.SkipSimplifiedLayerNormalization(x, skip, weight, bias, epsilon=0.1, results=4, **OWN)[::3],
        ]

    check(write, x=noise(2, 3, 10), skip=noise(2, 3, 10))


def test_embeddings():
    def write(g, ids, mask):
        tables, norm = (noise(9, 8), noise(6, 8)), (noise(8), noise(8))
        quantized = (
            codes(9, 8, dtype="uint8"),
            codes(6, 8, dtype="uint8"),
            *(codes(*s, dtype="uint8") for s in ((2, 8), (8,), (8,))),
        )
        return [
            *g.EmbedLayerNormalization(ids, mask, *tables, noise(2, 8), *norm, mask, results=3, **OWN),
            *g.EmbedLayerNormalization(ids, "", *tables, "", *norm, "", np.int32([[4, 0, 1, 1]]), results=2, **OWN),
            *g.QEmbedLayerNormalization(
                ids, mask, *quantized, mask, *[np.float32(0.1)] * 5, *[np.uint8(30)] * 5, results=2, **OWN
            ),
        ]

    check(write, ids=np.int32([[1, 8, 0, 3], [2, 2, 5, 7]]), mask=np.int32([[1, 1, 1, 1], [1, 1, 0, 0]]))


MASKS = {
    "none": "",
    "ends": np.int32([15, 6]),
    "ends and starts": np.int32([15, 9, 2, 0]),
    "keys": random.integers(0, 2, (2, 15), np.int32),
    "one for each sequence": np.int32([[1], [1]]),
    "one for all": np.int32([[1]]),
    "queries and keys": random.integers(0, 2, (2, 15, 15), np.int32),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask):
    def write(g, x):
        sizes = {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 32]}
        return [
            g.Attention(x, noise(12, 64, scale=0.3), noise(64), MASKS[mask], "", noise(1, 2, 15, 15), **sizes, **OWN)
        ]

    assert "attention" in check(write, x=noise(2, 15, 12))


def test_attention_with_a_past():
    def write(g, x, past):
        settings = {"num_heads": 2, "unidirectional": 1, "scale": 0.2, "results": 2} | OWN
        return g.Attention(
            x, noise(12, 48, scale=0.3), noise(48), np.int32([[1] * 7, [1, 0] + [1] * 5]), past, **settings
        )

    check(write, x=noise(2, 3, 12), past=noise(2, 2, 2, 4, 8))


def test_multi_head_attention():
    def write(g, query, key, past):
        settings, bias = {"num_heads": 2} | OWN, noise(48)
        return [
            g.MultiHeadAttention(query, key, g.Neg(key), bias, MASKS["keys"][:, :5], noise(2, 1, 3, 5), **settings),
            g.MultiHeadAttention(query, past, past, **settings),
            g.MultiHeadAttention(query, key, key, unidirectional=1, **settings),
            *g.MultiHeadAttention(
                query, query, query, bias, "", "", past, g.Neg(past), unidirectional=1, results=3, **settings
            ),
        ]

    check(write, query=noise(2, 3, 16), key=noise(2, 5, 16), past=noise(2, 2, 4, 8))


def test_rotary_embedding():
    def write(g, x, heads, places):
        whole, half = (noise(9, 4), noise(9, 4)), (noise(9, 2), noise(9, 2))
        return [
            g.RotaryEmbedding(x, places, *whole, **OWN),
            g.RotaryEmbedding(x, np.int64([2]), *half, num_heads=2, rotary_embedding_dim=4, interleaved=1, **OWN),
            g.RotaryEmbedding(heads, places, *whole, interleaved=1, **OWN),
        ]

    check(write, x=noise(2, 3, 16), heads=noise(2, 5, 3, 8), places=np.int64([[0, 1, 2], [8, 3, 3]]))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1, "softcap": 2.0, "local_window_size": 3},
        {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1, "packed": True, "sinks": True},
        {"smooth_softmax": 1},
    ],
    ids=str,
)
def test_group_query_attention(settings):
    graph, settings = Graph(), dict(settings)
    widths = {"query": 128} if settings.pop("packed", False) else {"query": 64, "key": 32, "value": 32}
    new = [graph.input(name, "float32", "batch", "new", width) for name, width in widths.items()]
    past = [graph.input(name, "float32", "batch", 2, "past", 16) for name in ("past_key", "past_value")]
    lengths = graph.input("lasts", "int32", "batch"), graph.input("total", "int32")
    tables = (noise(40, 8), noise(40, 8)) if "do_rotary" in settings else ("", "")
    sinks = ["", "", noise(4)] if settings.pop("sinks", False) else []
    outputs = graph.GroupQueryAttention(
        *[*new, "", ""][:3], *past, *lengths, *tables, *sinks, num_heads=4, kv_num_heads=2, results=3, **settings, **OWN
    )

    def call(count, held, lasts):
        tensors = {name: noise(len(lasts), count, width) for name, width in widths.items()}
        tensors |= {name: noise(len(lasts), 2, held, 16) for name in past}
        return tensors | {"lasts": np.int32(lasts), "total": np.int32(max(lasts) + 1)}

    # A prompt, steps of sequences of two lengths, a further chunk of a prompt, and a step in a larger cache.
    graph.check(outputs, [call(20, 0, [19, 19]), call(1, 7, [7, 4]), call(5, 9, [13]), call(1, 30, [11])], levels=(2,))
    program, padded = graph.compile(*outputs), call(9, 0, [8, 1])
    assert np.isfinite(program(**padded)[0]).all()
    if "local_window_size" not in settings:  # with one, ONNX Runtime may hide every key from the padding
        assert_matches(program, graph.model(*outputs).SerializeToString(), [padded], 1e-5)
    for unfit in (call(1, 3, [9]), call(4, 0, [3, -5])):
        with pytest.raises(stepwell.InputError, match="does not fit its total length or its cache"):
            program(**unfit)


def _grouped(g, x, key="x", value="x", past=("", ""), norms=(), **settings):
    given = x, key, value, *past, np.int32([2]), np.int32(3), *[""] * 7 * bool(norms), *norms
    return g.GroupQueryAttention(*given, num_heads=1, kv_num_heads=1, **settings, **OWN)


def _embedded(g, ids, positions):
    return g.EmbedLayerNormalization(np.int32(ids), "", noise(9, 8), noise(positions, 8), "", noise(8), noise(8), **OWN)


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda g, x: _grouped(g, x, value=""), "both its key and its value"),
        (lambda g, x: _grouped(g, x, past=(noise(1, 1, 4, 16), "")), "both its past_key and its past_value"),
        (lambda g, x: _grouped(g, x, past=(noise(1, 1, 4, 16), noise(1, 1, 3, 16))), "axis 2 of its past_value"),
        (lambda g, x: _grouped(g, x, norms=[noise(16)]), "both its q_norm_weight and its k_norm_weight"),
        (lambda g, x: _grouped(g, x, local_window_size=0), "hides every key"),
        (lambda g, x: g.MultiHeadAttention(x, x, x, noise(50), num_heads=2, **OWN), "axis 0 of its bias"),
        (lambda g, x: g.MultiHeadAttention(x, x, x, "", np.int32(1), num_heads=2, **OWN), "dimensions in its mask"),
        (lambda g, x: _embedded(g, [[1, 2, 3]], 2), "more tokens than positions"),
        (lambda g, x: _embedded(g, [[1, -2, 3]], 4), "index is negative"),
    ],
)
def test_inputs_that_do_not_fit_are_never_ignored(write, problem):
    graph = Graph()
    with pytest.raises(stepwell.StepwellError, match=problem):
        graph.compile(write(graph, graph.input("x", "float32", 1, 3, 16)))(noise(1, 3, 16))


def test_quantized_products():
    def write(g, x, a):
        b, scales, zeros, bias = codes(24, 48), np.abs(noise(48, scale=0.01)), codes(48) // 8, noise(48)
        return [
            g.MatMulIntegerToFloat(a, b, np.float32(0.03), scales, np.uint8(20), zeros, bias, **OWN),
            g.DynamicQuantizeMatMul(x, b, np.float32(0.02), "", bias, **OWN),
            g.QAttention(
                a, b, bias, np.float32(0.03), scales, np.int32([5, 3]), np.uint8(20), zeros, num_heads=2, **OWN
            ),
        ]

    check(write, x=noise(2, 5, 24), a=codes(2, 5, 24, dtype="uint8"))


def test_quantized_images_with_channels_last():
    def write(g, x):
        scale, zero = np.float32(0.125), np.uint8(20)
        filters = codes(4, 3, 2, 2), np.float32(0.01), np.int8(0)
        return [
            g.QLinearConv(x, scale, zero, *filters, scale, zero, channels_last=1, **OWN),
            g.NhwcMaxPool(x, kernel_shape=[2, 3], strides=[2, 1], **OWN),
        ]

    check(write, x=codes(1, 6, 5, 3, dtype="uint8"))


@pytest.mark.parametrize("scale_shape", [(2,), (2, 24)])
def test_quantized_lstm(scale_shape):
    def write(g, x):
        quantization = np.abs(noise(*scale_shape, scale=0.02)), np.zeros(scale_shape, np.int8)
        given = x, codes(2, 5, 24), codes(2, 6, 24), noise(2, 48), "", "", "", "", *quantization, *quantization
        return g.DynamicQuantizeLSTM(*given, hidden_size=6, direction="bidirectional", results=3, **OWN)

    check(write, tolerance=1e-4, x=noise(4, 1, 5))


def test_a_signal_of_rank_two():
    check(lambda g, x: [g.STFT(x, np.int64(5), np.hanning(20).astype(np.float32), np.int64(20))], x=noise(2, 61))


def test_a_refusal_counts_every_missing_operator():
    graph = Graph()
    x = graph.CDist(graph.Inverse(graph.Inverse(graph.input("x", "float32", 2, 2), **OWN), **OWN), "x", **OWN)
    with pytest.raises(
        stepwell.UnsupportedError, match=r"2 operators.*Inverse at .*\(2 nodes\).*CDist at .*\(1 node\)"
    ):
        graph.compile(x)


def test_a_missing_input_is_named():
    graph = Graph()
    with pytest.raises(stepwell.CompileError, match="lacks its input skip"):
        graph.compile(graph.SkipLayerNormalization(graph.input("x", "float32", 2, 2), "", noise(2), **OWN))
