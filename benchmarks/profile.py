"""Print the time of each kernel of a model: `python -m benchmarks.profile resnet18`."""

import argparse

import stepwell
from benchmarks import models

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Profile a model by kernel.")
    parser.add_argument("model", help=f"{', '.join(models.MODELS)}, or any timm architecture")
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    model, inputs = models.load(given.model)
    program = stepwell.compile(model, inputs, threads=given.threads)
    print(program.profile(*inputs), program.memory(*inputs), sep="\n")
