"""Published files, as they are shipped, each from one compilation."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_graph import assert_matches, measured_sizes

import stepwell

pytestmark = pytest.mark.models


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, name)


def tokens(batch, length):
    random = np.random.default_rng(length)
    return {
        "input_ids": random.integers(0, 30522, (batch, length)),
        "attention_mask": (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (batch, length)),
    }


def test_sentence_embeddings():
    path = download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    program = stepwell.compile(path)
    assert_matches(program, path, [tokens(1, 1), tokens(3, 17), tokens(1, 130), tokens(2, 512)])
    with pytest.raises(stepwell.InputError, match="/embeddings/"):
        program(**tokens(1, 513))
    # Each layer is an attention, two norms and six products. The embeddings have a norm too. For a single row the
    # products have versions of their own: four, since the queries, keys and values then share one.
    families = [launch.kernel.rpartition("_")[0] for launch in program._artifact.main.launches]
    assert families[families.index("rows") :].count("elementwise") == measured_sizes(program, 2) == 0
    assert [families.count(name) for name in ("attention", "rows", "contraction")] == [6, 6 * 2 + 1, 6 * (6 + 4)]


def test_speech_encoder():
    path = download("Xenova/whisper-tiny", "onnx/encoder_model.onnx")
    features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
    assert_matches(stepwell.compile(path), path, [{"input_features": features}], tolerance=1e-4)


def test_speech_synthesis():
    """The length of the sound depends on data. Both scales of noise are 0."""
    path = download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    random = np.random.default_rng(0)
    calls = [
        {"input": random.integers(1, 100, shape), "input_lengths": lengths, "scales": np.float32([0, 1, 0])}
        for shape, lengths in (((1, 9), [9]), ((1, 1), [1]), ((2, 20), [20, 13]))
    ]
    assert_matches(stepwell.compile(path), path, calls, tolerance=1e-3)


@pytest.mark.parametrize("name", ["model", "model_quantized"])
def test_kokoro_part_by_part(name):
    """Its phases and its codes amplify rounding, so each part between them starts from ONNX Runtime's values."""
    model = onnx.load(download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx"))
    amplifiers = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "Round", "STFT")
    nodes = [node for node in model.graph.node if node.op_type in amplifiers or node.name.endswith("l_sin_gen/Sin")]
    weights = {tensor.name for tensor in model.graph.initializer}
    phases = next(node for node in model.graph.node if node.name.endswith("generator/Where_1")).output[0]
    checked = sorted({node.input[0] for node in nodes} - weights - {value.name for value in model.graph.input})
    model.graph.output.extend(onnx.ValueInfoProto(name=value) for value in [*checked, phases])
    call = {
        "input_ids": np.int64([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": np.zeros((1, 256), np.float32),
        "speed": np.float32([1]),
    }
    values = onnxruntime.InferenceSession(model.SerializeToString()).run([*checked, phases], call)
    given = {f"given {value}": array for value, array in zip([*checked, phases], values)}
    del model.graph.output[-1]
    for node in model.graph.node:
        node.input[:] = [f"given {value}" if f"given {value}" in given else value for value in node.input]
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(value, 1, array.shape) for value, array in given.items()
    )
    call |= given
    # A recurrent layer quantizes its state in every step, where no cut can reach.
    assert_matches(stepwell.compile(model, call), model.SerializeToString(), [call], 1e-3 if name == "model" else 2e-2)
