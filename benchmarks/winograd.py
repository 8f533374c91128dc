"""The ResNets with no Winograd, with its small tiles and with its large ones: `python -m benchmarks.winograd`."""

import functools
import statistics

import torch

import stepwell
from benchmarks import models
from benchmarks.compare import TOLERANCE
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

LEVELS, ROUNDS = (1, 2, 3), 7


def measure(name):
    model, inputs = models.load(name)
    programs = {level: stepwell.compile(model, inputs, opt_level=level) for level in LEVELS}
    expected = model(*inputs)
    for level, program in programs.items():
        if not (program(*inputs) - expected).abs().max() <= TOLERANCE * expected.abs().max():
            raise SystemExit(f"{name} is wrong at level {level}")
    calls = {level: functools.partial(program, *inputs) for level, program in programs.items()}
    times, _ = interleave({level: functools.partial(median_seconds, call) for level, call in calls.items()}, ROUNDS)
    return [name] + [
        f"{1e3 * statistics.median(times[level]):.1f} ({programs[level].memory(*inputs).weights / 1e6:.0f})"
        for level in LEVELS
    ]


if __name__ == "__main__":
    with torch.no_grad():
        rows = [measure(name) for name in ("resnet18", "resnet50")]
    print(table(["Milliseconds (MB of weights)", *(f"`opt_level={level}`" for level in LEVELS)], rows))
