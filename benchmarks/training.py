"""Twenty training steps beside eager PyTorch and Inductor: `python -m benchmarks.training resnet18`."""

import argparse
import copy
import statistics

import torch

from benchmarks import models
from benchmarks.rounds import interleave, median_seconds

STEPS, BATCH = 20, 8


def trainer(model, inputs, backend):
    """One step toward a fixed target, in training mode but without dropout."""
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    options = {"strict": True} if backend == "stepwell" else None
    forward = model if backend == "eager" else torch.compile(model, backend=backend, options=options)

    def step():
        optimizer.zero_grad()
        loss = (forward(*inputs) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description="Check and time training steps.")
    parser.add_argument("model")
    parser.add_argument("--backends", nargs="+", default=["stepwell", "inductor"])
    given = parser.parse_args()
    model, inputs = models.load(given.model)
    inputs = [torch.randn(BATCH, *x.shape[1:]) if x.is_floating_point() else x.repeat(BATCH, 1) for x in inputs]
    steps = {backend: trainer(model, inputs, backend) for backend in ("eager", *given.backends)}
    losses = {backend: torch.tensor([step() for _ in range(STEPS)]) for backend, step in steps.items()}
    times, _ = interleave({backend: lambda step=step: median_seconds(step, 0) for backend, step in steps.items()}, 3)
    for backend in steps:
        drift = (losses[backend] / losses["eager"] - 1).abs().max()
        print(f"{backend}: {1e3 * statistics.median(times[backend]):.0f} ms a step, loss within {drift:.0e} of eager's")


if __name__ == "__main__":
    main()
