"""A 512-cubed matmul as a transform script schedules it, beside our own schedule: `python -m benchmarks.scripts`."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import numpy as np

import stepwell
from benchmarks.report import table
from benchmarks.rounds import interleave, median_seconds
from stepwell.runtime.cores import default_threads

TUTORIAL = Path(__file__).parent.parent / "examples" / "tutorial"
TUTORIAL_TILE = "[4, 16, 1]"
# The first suits sixteen registers of 8 floats, and the last two suit thirty-two of 16.
REGISTER_TILES = (TUTORIAL_TILE, "[4, 32, 1]", "[8, 32, 1]", "[4, 64, 1]")


def programs(target):
    """Our own schedule, and the tutorial's script with each register tile."""
    compile = functools.partial(stepwell.compile, TUTORIAL / "matmul.mlir", target=target)
    compiled = {"Stepwell's own": compile()}
    with tempfile.TemporaryDirectory() as folder:
        for tile in REGISTER_TILES:
            path = Path(folder, "tile.mlir")
            path.write_text((TUTORIAL / "tile.mlir").read_text().replace(TUTORIAL_TILE, tile))
            compiled[f"The script, with tiles of {tile}"] = compile(transform=path)
    return compiled


def main():
    parser = argparse.ArgumentParser(description="Compare a transform script's matmul with Stepwell's own.")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    compiled, counts = programs(given.target), sorted({1, default_threads()})
    a, b = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(np.float32)
    rows = {name: [name] for name in compiled}
    for count in counts:
        rivals = {}
        for name, program in compiled.items():
            program.threads, c = count, np.zeros((512, 512), np.float32)
            program(a, b, c)
            if not np.allclose(c, a @ b, atol=1e-3):
                raise SystemExit(f"{name}: the result is wrong")
            rivals[name] = functools.partial(median_seconds, functools.partial(program, a, b, c))
        seconds = {name: statistics.median(times) for name, times in interleave(rivals, given.rounds)[0].items()}
        for name, took in seconds.items():
            rows[name].append(f"{took * 1e3:.2f} ms, {took / next(iter(seconds.values())):.2f}x")
    print(table(["Schedule", *(f"{count} thread{'s' * (count > 1)}" for count in counts)], list(rows.values())))


if __name__ == "__main__":
    main()
