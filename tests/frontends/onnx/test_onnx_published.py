"""Published files, as they are shipped, each from one compilation."""

import numpy as np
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
    # Each layer is eight products, a softmax and two norms. The embeddings have a norm too.
    families = [launch.kernel.rpartition("_")[0] for launch in program._artifact.main.launches]
    assert families[families.index("rows") :].count("elementwise") == measured_sizes(program, 2) == 0
    assert (families.count("contraction"), families.count("rows")) == (6 * 8, 6 * 3 + 1)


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
