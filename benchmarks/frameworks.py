"""Time the models of frameworks that run on XLA, beside the framework itself.

Each module of `MODULES` has `MODELS`, which maps a name to a function that builds the source and its inputs, and
`xla(source, inputs)`, which returns a call that gives the finished result. It is imported only in a rival's process.
"""

import functools
import importlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

MODULES = {
    "jax-resnet18": "benchmarks.jax_models",
    "jax-encoder": "benchmarks.jax_models",
    "keras-resnet18": "benchmarks.tensorflow_models",
    "keras-encoder": "benchmarks.tensorflow_models",
}
_call = None  # in a rival's process


def _start(name, engine, threads):
    """Return the first result, and how long it took."""
    global _call
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # XLA takes a thread for each core that it has
    module = importlib.import_module(MODULES[name])
    source, inputs = module.MODELS[name]()
    start = time.perf_counter()
    if engine == "xla":
        _call = module.xla(source, inputs)
    else:
        import stepwell

        _call = functools.partial(stepwell.compile(source, inputs, threads=threads), *inputs)
    return np.array(_call()), time.perf_counter() - start


def _time():
    return median_seconds(_call)


def compare(name, threads, rounds, tolerance):
    rows, rivals, results = {}, {}, {}
    with ExitStack() as stack:
        for engine in ("xla", "stepwell"):
            runner = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            results[engine], first = runner.submit(_start, name, engine, threads).result()
            error = float(np.abs(results[engine] - results["xla"]).max() / np.abs(results["xla"]).max())
            if not error <= tolerance:
                raise SystemExit(f"{engine} is wrong on {name}: its error is {error:.1e} of the largest output")
            rows[engine] = {"first_seconds": first, "error": error}
            rivals[engine] = functools.partial(lambda runner: runner.submit(_time).result(), runner)
        times, stolen = interleave(rivals, rounds)
    for engine, row in rows.items():
        row.update(ms=1e3 * statistics.median(times[engine]), rounds_ms=[1e3 * t for t in times[engine]], stolen=stolen)
    return rows


def summary(results):
    def line(name, xla, ours):
        return [name, f"{xla['ms']:.2f}", f"{ours['ms']:.2f}", f"{xla['ms'] / ours['ms']:.2f}x", f"{ours['error']:.0e}"]

    rows = [line(name, row["xla"], row["stepwell"]) for name, row in results.items()]
    return table(["Model", "XLA (ms)", "Stepwell (ms)", "Speed over XLA", "Largest error"], rows)
