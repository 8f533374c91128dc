"""Check and time whole models as people have them, beside ONNX Runtime: `python -m benchmarks.real_files`."""

import argparse
import functools
import logging
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds
from stepwell.runtime.cores import default_threads

LEVELS = onnxruntime.GraphOptimizationLevel


def session(path, saved=None, level=LEVELS.ORT_ENABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.graph_optimization_level = (
        default_threads(),
        4,
        level,
    )
    options.optimized_model_filepath = str(saved or "")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def kokoro(name, path):
    random = np.random.default_rng(0)
    ids = np.array([[0, *random.integers(1, 150, 30), 0]])
    call = {"input_ids": ids, "style": random.standard_normal((1, 256), np.float32) / 10, "speed": np.float32([1])}
    return hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx"), [call]


def _optimize_transformer(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(path))


def _quantize(source, path):
    from onnxruntime.quantization import quantize_dynamic

    # Of 7 bits, since ONNX Runtime's products saturate with more on some processors.
    quantize_dynamic(source, path, reduce_range=True, extra_options={"DefaultTensorType": 1})


def minilm(steps, path):
    """MiniLM after some of ONNX Runtime's tools, one after the other."""
    source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for step in steps if not path.exists() else ():
        step(source, made := path.with_suffix(".new.onnx"))
        source = str(made.replace(path))
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    call = {
        "input_ids": ids,
        "attention_mask": (np.arange(128) < 120)[None].astype(np.int64),
        "token_type_ids": 0 * ids,
    }
    return path if steps else source, [call]


def detector(name, sizes, path):
    """One of torchvision's detectors, with random weights under which it finds boxes."""
    import torchvision

    torch.manual_seed(0)
    images = [torch.nn.functional.interpolate(torch.rand(1, 3, 12, 12), size, mode="bilinear")[0] for size in sizes]
    if not path.exists():
        settings = {"min_size": 320, "max_size": 480} if "rcnn" in name else {}
        model = getattr(torchvision.models.detection, name)(
            weights=None, weights_backbone=None, num_classes=11, **settings
        )
        for norm in model.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.momentum = None
        with torch.no_grad():
            features = model.backbone.train()(torch.rand(4, 3, 320, 320))
            if "ssd" in name:
                model.head.train()(list(features.values()))
        axes = {"image": {1: "height", 2: "width"}}
        torch.onnx.export(model.eval(), ([images[0]],), path, input_names=["image"], dynamic_axes=axes, dynamo=False)
    return path, [{"image": image.numpy()} for image in images]


class _Whisper(torch.nn.Module):
    """Whisper's encoder with its log-mel spectrogram in front."""

    def __init__(self):
        from transformers import WhisperFeatureExtractor, WhisperModel

        super().__init__()
        self.encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
        self.register_buffer("filters", torch.from_numpy(WhisperFeatureExtractor().mel_filters.T).float())
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, sound):
        power = torch.stft(sound, 400, 160, window=self.window, return_complex=True)[..., :-1].abs() ** 2
        logarithm = (self.filters @ power).clamp(min=1e-10).log10()
        return self.encoder((torch.maximum(logarithm, logarithm.max() - 8) + 4) / 4).last_hidden_state


def whisper():
    return _Whisper().eval(), {"sound": torch.randn(1, 480_000) / 10}


def unet():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"] * 2, "up_block_types": ["CrossAttnUpBlock2D"] * 2}
    model = UNet2DConditionModel(block_out_channels=(64, 128), layers_per_block=1, cross_attention_dim=96, **blocks)
    inputs = {
        "sample": torch.randn(2, 4, 32, 32),
        "timestep": torch.tensor(10),
        "encoder_hidden_states": torch.randn(2, 77, 96),
    }
    return model.eval(), inputs


FILES = {
    "kokoro": functools.partial(kokoro, "model"),
    "kokoro-quantized": functools.partial(kokoro, "model_quantized"),
    "minilm": functools.partial(minilm, []),
    "minilm-transformer-optimizer": functools.partial(minilm, [_optimize_transformer]),
    "minilm-saved": functools.partial(minilm, [session]),
    "minilm-quantized-saved": functools.partial(minilm, [_quantize, session]),
    "minilm-optimizer-quantized": functools.partial(minilm, [_optimize_transformer, _quantize]),
    "faster-rcnn": functools.partial(detector, "fasterrcnn_resnet50_fpn", [(320, 320), (300, 451)]),
    "ssdlite": functools.partial(detector, "ssdlite320_mobilenet_v3_large", [(320, 320), (300, 451)]),
}
MODULES = {"whisper-from-sound": whisper, "unet": unet}


def _spectrum(sound):
    """The magnitudes of short transforms, which do not depend on the phase that rounding moves."""
    return torch.stft(torch.from_numpy(sound), 1024, window=torch.hann_window(1024), return_complex=True).abs().numpy()


def error(name, actual, expected):
    """The largest relative error, in the root mean square, of any result. It is infinite if a shape differs."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return np.inf
    pairs = (map(_spectrum, pair) if "kokoro" in name else pair for pair in zip(actual, expected))
    return max(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1) for got, want in pairs)


def _arrays(results):
    return [np.asarray(x) for x in torch.utils._pytree.tree_leaves(results)]


def measure(name, folder, rounds):
    """Yield a row of the table for each call. A module is compiled from PyTorch, and is checked against eager."""
    path, start = folder / f"{name}.onnx", time.perf_counter()
    if name in MODULES:
        torch.manual_seed(0)
        model, inputs = MODULES[name]()
        if not path.exists():
            torch.onnx.export(model, (), path, kwargs=inputs, verbose=False)
        calls, start = [{key: x.numpy() for key, x in inputs.items()}], time.perf_counter()
        program = stepwell.compile(model, inputs)
    else:
        (path, calls), start = FILES[name](path), time.perf_counter()
        program = stepwell.compile(path)
    seconds, peer = time.perf_counter() - start, session(path)
    for call in calls:
        expected = _arrays(model(**inputs) if name in MODULES else peer.run(None, call))
        rivals = {"peer": functools.partial(peer.run, None, call), "ours": functools.partial(program, **call)}
        times, _ = interleave({key: functools.partial(median_seconds, run) for key, run in rivals.items()}, rounds)
        theirs, ours = (1e3 * statistics.median(each) for each in times.values())
        shape, wrong = (
            "x".join(map(str, next(iter(call.values())).shape)),
            error(name, _arrays(program(**call)), expected),
        )
        yield [name, shape, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.2f}x", f"{wrong:.0e}", f"{seconds:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Check and time whole models beside ONNX Runtime.")
    parser.add_argument("--models", nargs="+", default=[*FILES, *MODULES], choices=[*FILES, *MODULES])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path("build/real-files"), help="where the files are kept")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    given.folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        rows = [row for name in given.models for row in measure(name, given.folder, given.rounds)]
    print(table(["Model", "Input", "ONNX Runtime (ms)", "Stepwell (ms)", "Speed", "Error", "Compiling (s)"], rows))
