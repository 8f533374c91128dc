"""What the option `tune` gains, from an empty cache: `python -m benchmarks.tuning --help`."""

import argparse
import functools
import os
import statistics
import tempfile

import torch

import stepwell
from benchmarks import models
from benchmarks.compare import TOLERANCE
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds


def measure(name, seconds, rounds):
    model, inputs = models.load(name)
    exported, expected = torch.export.export(model, inputs), model(*inputs)
    programs = {"default": stepwell.compile(exported), "tuned": stepwell.compile(exported, inputs, tune=seconds)}
    if not (programs["tuned"](*inputs) - expected).abs().max() <= TOLERANCE * expected.abs().max():
        raise SystemExit(f"{name} is wrong once it is tuned")
    calls = {title: functools.partial(program, *inputs) for title, program in programs.items()}
    times, _ = interleave({title: functools.partial(median_seconds, call) for title, call in calls.items()}, rounds)
    default, tuned = map(statistics.median, times.values())
    usual = programs["default"].schedules
    changed = {kernel: own for kernel, own in programs["tuned"].schedules.items() if own not in usual.values()}
    print(name, changed, flush=True)
    return [name, f"{1e3 * default:.2f}", f"{1e3 * tuned:.2f}", f"{default / tuned:.2f}x", str(len(changed))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time tuned programs beside the default ones.")
    parser.add_argument("--models", nargs="+", default=list(models.MODELS))
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    with torch.no_grad(), tempfile.TemporaryDirectory() as os.environ["STEPWELL_CACHE_DIR"]:
        rows = [measure(name, given.seconds, given.rounds) for name in given.models]
    print(table(["Model", "Default (ms)", "Tuned (ms)", "Gain", "Schedules changed"], rows))
