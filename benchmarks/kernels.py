"""The models' large contractions against the FMA limit: `python -m benchmarks.kernels --help`.

Each is timed where it runs, inside its model, with its epilogue and with weights that come from memory.
"""

import argparse
import functools
import statistics

import stepwell
from benchmarks import models
from benchmarks.report import table
from benchmarks.rounds import interleave
from stepwell.diagnostics import fma_limit
from stepwell.runtime.cores import default_threads

LARGE = 100e6  # floating-point operations in one launch


def measure(program, inputs, rounds):
    """Each large contraction's work and its seconds in each round, by its loops, and the limit in each round."""
    rivals = {
        "limit": functools.partial(fma_limit.gflops, program.threads),
        "profile": lambda: program.profile(*inputs),
    }
    measured, _ = interleave(rivals, rounds)
    work, seconds = {}, {}
    for number, profile in enumerate(measured["profile"]):
        for kernel in profile.kernels:
            flops = (kernel.gflops or 0) * 1e9 * kernel.seconds
            if flops >= LARGE * kernel.launches:
                work[kernel.launch.loops] = work.get(kernel.launch.loops, 0) + flops / rounds
                seconds.setdefault(kernel.launch.loops, [0] * rounds)[number] += kernel.seconds
    return work, seconds, measured["limit"]


def shares_of_limit(work, seconds, limits, pick_time, pick_limit):
    return {
        loops: (flops, flops / pick_time(seconds[loops]) / 1e9 / pick_limit(limits)) for loops, flops in work.items()
    }


def main():
    parser = argparse.ArgumentParser(description="Compare the models' large contractions with the FMA limit.")
    parser.add_argument("--models", nargs="+", default=list(models.MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, default_threads()}))
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    titles = [
        f"{count} thread{'s' * (count > 1)}, {which}" for count in given.threads for which in ("median", "best round")
    ]
    summary = []
    for name in given.models:
        model, inputs = models.load(name)
        program = stepwell.compile(model, inputs)
        expected = model(*inputs)
        if not (program(*inputs) - expected).abs().max() <= 1e-4 * expected.abs().max():
            raise SystemExit(f"the result for {name} is wrong")
        columns = []
        for program.threads in given.threads:
            measured = measure(program, inputs, given.rounds)
            columns += [
                shares_of_limit(*measured, statistics.median, statistics.median),
                shares_of_limit(*measured, min, max),
            ]
            print(f"{name}, {program.threads} thread(s): the limit is {statistics.median(measured[2]):.0f} GFLOP/s")
        rows = [[loops, *(f"{shares[loops][1]:.0%}" for shares in columns)] for loops in columns[0]]
        print(table(["Loops", *titles], rows), "\n", flush=True)
        if rows:
            overall = [
                sum(f for f, _ in shares.values()) / sum(f / share for f, share in shares.values())
                for shares in columns
            ]
            least = [min(share for _, share in shares.values()) for shares in columns]
            summary.append([name, str(len(rows)), *(f"{a:.0%} (least {b:.0%})" for a, b in zip(overall, least))])
    print(table(["Model", "Shapes", *titles], summary))


if __name__ == "__main__":
    main()
