"""One compilation of MiniLM beside a static one for each shape: `python -m benchmarks.dynamic_shapes`."""

import argparse
import statistics

import torch

import stepwell
from benchmarks import models
from benchmarks.rounds import interleave, median_seconds

SHAPES = ["1x16", "1x128", "1x77", "4x50", "8x128", "1x384"]
TOLERANCE = 1e-4  # as a share of the largest result


def tokens(batch, length):
    mask = torch.arange(length) < length - torch.arange(batch)[:, None]
    return torch.randint(1000, 30000, (batch, length)), mask.long()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description="Check and time MiniLM with open batch and length.")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BATCHxLENGTH")
    parser.add_argument("--rounds", type=int, default=5, help="0 only checks the results")
    given = parser.parse_args()
    model, example = models.load("minilm")
    dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    dynamic = stepwell.compile(model, example, dynamic_shapes=((dims, dims),))
    for shape in given.shapes:
        inputs = tokens(*map(int, shape.split("x")))
        programs, expected = {"dynamic": dynamic, "static": stepwell.compile(model, inputs)}, model(*inputs)
        for name, program in programs.items():
            error = (program(*inputs) - expected).abs().max() / expected.abs().max()
            if not error <= TOLERANCE:
                raise SystemExit(f"{shape}: the {name} program differs from eager by {error:.0e}")
        if not given.rounds:
            print(f"{shape}: both match eager")
            continue
        rivals = {name: lambda p=p: median_seconds(lambda: p(*inputs)) for name, p in programs.items()}
        times, _ = interleave(rivals, given.rounds)
        ratio = statistics.median(a / b for a, b in zip(times["dynamic"], times["static"]))
        each = ", ".join(f"{name} {1e3 * statistics.median(times[name]):.2f} ms" for name in programs)
        print(f"{shape}: {each}, ratio {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
