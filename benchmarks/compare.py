"""Time the models on every engine, each in a process of its own: `python -m benchmarks.compare --help`."""

import argparse
import functools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from benchmarks import frameworks, models, report
from benchmarks.engines import ENGINES, LOWER_PRECISION, NEED_ONNX, NEED_QUANTIZED
from benchmarks.quantize import quantize
from benchmarks.rounds import interleave, median_seconds
from stepwell.runtime.cores import default_threads

TOLERANCE = 1e-4  # of the largest output
_call = None  # in an engine's process


def _reference(name, onnx_file, quantized_file):
    warnings.simplefilter("ignore")
    model, inputs = models.load(name)
    with torch.no_grad():
        expected = model(*inputs).numpy()
        if onnx_file:
            torch.onnx.export(model, inputs, onnx_file, verbose=False)
        if quantized_file:
            quantize(onnx_file, quantized_file, inputs)
    return expected


def _start(name, engine, threads, onnx_file, cache):
    """Return the first result, and how long it took from empty caches."""
    global _call
    warnings.simplefilter("ignore")
    # Inductor keeps its precompiled headers in the temporary folder, wherever its cache is.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, STEPWELL_CACHE_DIR=cache, TMPDIR=cache)
    tempfile.tempdir = None
    torch.set_num_threads(threads)
    model, inputs = models.load(name)
    torch.set_grad_enabled(False)
    start = time.perf_counter()
    _call = (ENGINES | LOWER_PRECISION)[engine](model, inputs, threads, onnx_file)
    result = _call()
    return np.array(np.asarray(result)), time.perf_counter() - start


def _time():
    return median_seconds(_call)


def compare(name, engines, threads, rounds, tolerance=TOLERANCE):
    def process():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        onnx_file = f"{folder}/model.onnx" if set(engines) & set(NEED_ONNX) else None
        quantized_file = f"{folder}/int8.onnx" if set(engines) & set(NEED_QUANTIZED) else None
        with process() as exporter:
            expected = exporter.submit(_reference, name, onnx_file, quantized_file).result()
        rows, rivals = {}, {}
        for engine in engines:
            runner = stack.enter_context(process())
            file = quantized_file if engine in NEED_QUANTIZED else onnx_file
            result, first = runner.submit(_start, name, engine, threads, file, tempfile.mkdtemp(dir=folder)).result()
            error = float(np.abs(result - expected).max() / np.abs(expected).max())
            if not error <= tolerance:
                raise SystemExit(f"{engine} is wrong on {name}: its error is {error:.1e} of the largest output")
            rms_error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
            rows[engine] = {"first_seconds": first, "error": error, "rms_error": rms_error}
            rivals[engine] = functools.partial(lambda runner: runner.submit(_time).result(), runner)
        times, stolen = interleave(rivals, rounds)
    for engine, row in rows.items():
        row.update(ms=1e3 * statistics.median(times[engine]), rounds_ms=[1e3 * t for t in times[engine]], stolen=stolen)
    return rows


def main():
    parser = argparse.ArgumentParser(description="Time models on Stepwell and its peers.")
    parser.add_argument(
        "--models",
        nargs="+",
        default=[*models.MODELS, *frameworks.MODULES],
        help="or `others`, or any timm architecture",
    )
    parser.add_argument("--engines", nargs="+", default=list(ENGINES), choices=ENGINES)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="where the figures and the chart go")
    given = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results, beside_xla = {}, {}
    given.out.mkdir(parents=True, exist_ok=True)
    for name in models.OTHERS if given.models == ["others"] else given.models:
        if name in frameworks.MODULES:
            rows = beside_xla[name] = frameworks.compare(name, given.threads, given.rounds, TOLERANCE)
        else:
            rows = results[name] = compare(name, given.engines, given.threads, given.rounds)
        print(name, *(f"{engine} {row['ms']:.2f} ms" for engine, row in rows.items()), sep="  ", flush=True)
        (given.out / "models.json").write_text(json.dumps(results | beside_xla, indent=1))
    if results:
        print(report.tables(results))
        report.chart(results, given.out / "speed.svg")
    if beside_xla:
        print(f"\n{frameworks.summary(beside_xla)}")


if __name__ == "__main__":
    main()
