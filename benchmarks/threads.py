"""How busy many threads could be, as modelled, and the cost of too many: `python -m benchmarks.threads`."""

import argparse
import functools
import math
import statistics

import torch

import stepwell
from benchmarks import models
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds
from stepwell.runtime.cores import default_threads

MODELLED, ASKED = (8, 32, 64), (8, 64)


def busy(profile, threads):
    """The share of their time that threads would work, if each launch's tiles were equal and cost nothing to deal."""
    spent = sum(kernel.seconds / kernel.tiles * math.ceil(kernel.tiles / threads) for kernel in profile.kernels)
    return profile.seconds / (threads * spent)


def measure(name, rounds):
    model, inputs = models.load(name)
    program = stepwell.compile(model, inputs, threads=1)
    profile, expected = program.profile(*inputs), program(*inputs)

    def seconds_on(threads):
        program.threads = threads
        if not torch.equal(program(*inputs), expected):
            raise SystemExit(f"{name} gives other results on {threads} threads")
        return median_seconds(functools.partial(program, *inputs))

    cores = default_threads()
    times, _ = interleave({count: functools.partial(seconds_on, count) for count in (cores, *ASKED)}, rounds)
    slower = [statistics.median(times[count]) / statistics.median(times[cores]) for count in ASKED]
    return [name, *(f"{busy(profile, count):.0%}" for count in MODELLED), *(f"{each:.2f}x" for each in slower)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Deal out each launch's tiles to many threads.")
    parser.add_argument("--models", nargs="+", default=list(models.MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    with torch.no_grad():
        rows = [measure(name, given.rounds) for name in given.models]
    titles = [*(f"{count} busy, modelled" for count in MODELLED), *(f"Time with `threads={count}`" for count in ASKED)]
    print(table(["Model", *titles], rows))
