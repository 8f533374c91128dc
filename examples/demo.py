"""Compile two small models, show their stages, check their results, and time them beside eager PyTorch."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import stepwell


def convolutional_network():
    def block(inputs, outputs, size, stride=1, groups=1):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups), nn.BatchNorm2d(outputs), nn.ReLU()]

    layers = [*block(3, 32, 3, 2), *block(32, 64, 3), nn.MaxPool2d(2), *block(64, 64, 3, groups=64), *block(64, 128, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)), torch.randn(
        1, 3, 128, 128
    )


def transformer_block():
    return nn.TransformerEncoderLayer(256, 8, 1024, activation="gelu", batch_first=True), torch.randn(1, 128, 256)


def milliseconds(calls, x):
    """The median of each call's times, taken in turns."""
    times = [[] for _ in calls]
    for _ in range(10):
        for call, samples in zip(calls, times):
            for _ in range(10):
                start = time.perf_counter()
                call(x)
                samples.append(time.perf_counter() - start)
    return [1e3 * statistics.median(samples) for samples in times]


@torch.no_grad()
def show(title, model, x):
    print(title)
    with tempfile.TemporaryDirectory() as folder:
        program = stepwell.compile(model.eval(), (x,), dump_dir=folder)
        for dump in sorted(Path(folder).glob("[0-9]-*")):
            print(f"  {dump.stem.partition('-')[2]:<14}ok {len(dump.read_text().splitlines()):>7} lines")
    expected = model(x)
    error = ((program(x) - expected).abs().max() / expected.abs().max()).item()
    if not error <= 1e-4:
        raise SystemExit(f"the result is wrong: its error is {error:.1e} of the largest output")
    eager, compiled = milliseconds([model, program], x)
    print(f"  matches eager PyTorch to {error:.0e} of the largest output")
    print(f"  eager {eager:.2f} ms, Stepwell {compiled:.2f} ms: {eager / compiled:.1f}x on {program.threads} threads\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    show("A convolutional network", *convolutional_network())
    show("A transformer block", *transformer_block())
