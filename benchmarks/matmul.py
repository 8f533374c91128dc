"""Large matmuls against the FMA limit of an instruction set: `python -m benchmarks.matmul --target cpu:x86-64-v3`."""

import argparse
import functools
import statistics

import torch

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds
from stepwell.diagnostics import fma_limit
from stepwell.runtime.cores import default_threads

SHAPES = ((1024, 1024, 1024), (2048, 2048, 2048), (512, 3072, 768))


def share(program, inputs, work, target, rounds):
    rivals = {
        "limit": functools.partial(fma_limit.gflops, program.threads, target=target),
        "ours": lambda: work / 1e9 / median_seconds(lambda: program(*inputs)),
    }
    rates, _ = interleave(rivals, rounds)
    ours, limit = (statistics.median(rates[name]) for name in ("ours", "limit"))
    return f"{ours / limit:.0%} of {limit:.0f}"


def main():
    parser = argparse.ArgumentParser(description="Compare large matmuls with the FMA limit.")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    counts, rows = sorted({1, default_threads()}), []
    torch.set_grad_enabled(False)
    for m, n, k in SHAPES:
        x, layer = torch.randn(m, k), torch.nn.Linear(k, n, bias=False)
        for kind, source, inputs in (("weights", layer, (x,)), ("inputs", torch.mm, (x, layer.weight.T.contiguous()))):
            program, expected = stepwell.compile(source, inputs, target=given.target), layer(x)
            if not (program(*inputs) - expected).abs().max() <= 1e-4 * expected.abs().max():
                raise SystemExit(f"the result for {m}x{n}x{k} is wrong")
            rows.append([f"{m}x{n}x{k}, {kind}"])
            for program.threads in counts:
                rows[-1].append(share(program, inputs, 2 * m * n * k, given.target, given.rounds))
    print(table(["Share of the limit in GFLOP/s", *(f"{count} thread{'s' * (count > 1)}" for count in counts)], rows))


if __name__ == "__main__":
    main()
