"""The memory that each model's program holds: `python -m benchmarks.memory`."""

import torch

import stepwell
from benchmarks import models
from benchmarks.report import table

TITLES = ["Source's weights", "Program's weights", "Largest live set", "Arena", "Scratch, two threads"]


def measure(name):
    model, inputs = models.load(name)
    program = stepwell.compile(model, inputs, threads=2)
    source = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    held = program.memory(*inputs)
    weights = (f"{size / 1e6:.1f}" for size in (source, held.weights))
    others = (f"{size / 1e6:.2f}" for size in (program.parts().artifact.main.live_bytes, held.arena, held.scratch))
    return [name, *weights, *others]


if __name__ == "__main__":
    with torch.no_grad():
        print(table(["Model", *TITLES], [measure(name) for name in models.MODELS]))
