"""Time batches of Fourier transforms beside PyTorch's: `python -m benchmarks.fourier`."""

import argparse
import functools
import statistics

import torch

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds

KINDS = {"fft": torch.complex64, "rfft": torch.float32, "irfft": torch.complex64}


def measure(kind, length, batch, rounds):
    """Return Stepwell's time as a multiple of PyTorch's, with both times in microseconds."""
    x = torch.randn(batch, length // 2 + 1 if kind == "irfft" else length, dtype=KINDS[kind])
    function = functools.partial(getattr(torch.fft, kind), n=length)
    program, expected = stepwell.compile(lambda x: function(x), (x,)), function(x)
    torch.testing.assert_close(program(x), expected, rtol=0, atol=1e-5 * expected.abs().max().item())
    rivals = {run: functools.partial(median_seconds, functools.partial(run, x), 0.1) for run in (function, program)}
    theirs, ours = (1e6 * statistics.median(times) for times in interleave(rivals, rounds)[0].values())
    return f"{ours / theirs:.2f} ({ours:.0f}, {theirs:.0f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time Fourier transforms beside PyTorch's.")
    parser.add_argument("--lengths", type=int, nargs="+", default=[400, 512, 4096])
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    rows = [
        [str(length), str(batch), *(measure(kind, length, batch, given.rounds) for kind in KINDS)]
        for length in given.lengths
        for batch in given.batches
    ]
    print(table(["Length", "Batch", *(f"`{kind}`" for kind in KINDS)], rows))
