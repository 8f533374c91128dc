"""Twenty training steps beside eager PyTorch and Inductor: `python -m benchmarks.training resnet18`."""

import argparse
import copy
import statistics

import torch

from benchmarks import models
from benchmarks.rounds import interleave, median_seconds

STEPS, BATCH, CLASSES = 20, 8, 10
# At 1e-3 ResNet-18 learns the batch by heart, and a change of 1e-7 in the input then moves eager's own loss by 2%.
LEARNING_RATE = 3e-4
TOLERANCE = 1e-2  # as a share of eager's loss at the same step
LEAST_FALL = 0.2  # of eager's loss over all steps, so that wrong gradients cannot stay within the tolerance


def batch_like(example):
    """Different images or tokens in each row. A mask, which holds only zeros and ones, is repeated."""
    shape = (BATCH, *example.shape[1:])
    if example.is_floating_point():
        return torch.randn(shape)
    return example.repeat(BATCH, 1) if example.max() <= 1 else torch.randint(example.min(), example.max(), shape)


def trainer(model, inputs, labels, backend):
    """One step of learning to classify a batch, in training mode but without dropout."""
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):  # BERT's attention reads its rate from such a module too
            module.p = 0
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    options = {"strict": True} if backend == "stepwell" else None
    forward = model if backend == "eager" else torch.compile(model, backend=backend, fullgraph=True, options=options)

    def step():
        optimizer.zero_grad()
        result = forward(*inputs)
        loss = torch.nn.functional.cross_entropy(result[:, 0] if result.ndim == 3 else result, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def check_losses(steps):
    """Exit with an error unless eager's loss falls and the others follow it."""
    losses = {backend: torch.tensor([step() for _ in range(STEPS)]) for backend, step in steps.items()}
    eager = losses["eager"]
    if not eager[-1] <= (1 - LEAST_FALL) * eager[0]:
        raise SystemExit(f"eager's loss went from {eager[0]:.4f} to {eager[-1]:.4f}, too little to check others by")
    for backend, loss in losses.items():
        drift = (loss / eager - 1).abs().max()
        print(f"{backend}: loss from {loss[0]:.4f} to {loss[-1]:.4f}, within {drift:.0e} of eager's", flush=True)
        if not drift <= TOLERANCE:
            raise SystemExit(f"{backend} does not follow eager's loss")


def main():
    parser = argparse.ArgumentParser(description="Check and time training steps.")
    parser.add_argument("model")
    parser.add_argument("--backends", nargs="+", default=["stepwell", "inductor"])
    parser.add_argument("--rounds", type=int, default=3, help="0 only checks the losses")
    given = parser.parse_args()
    model, examples = models.load(given.model)
    inputs, labels = list(map(batch_like, examples)), torch.randint(CLASSES, (BATCH,))
    steps = {backend: trainer(model, inputs, labels, backend) for backend in ("eager", *given.backends)}
    check_losses(steps)
    if given.rounds:
        rivals = {backend: lambda step=step: median_seconds(step, 0) for backend, step in steps.items()}
        for backend, times in interleave(rivals, given.rounds)[0].items():
            print(f"{backend}: {1e3 * statistics.median(times):.0f} ms a step")


if __name__ == "__main__":
    main()
