"""The time that each kernel of a program takes."""

import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from stepwell.errors import InputError
from stepwell.runtime.artifact import Launch
from stepwell.runtime.executable import LaunchTimes, Simulation
from stepwell.runtime.files import replacing

LEAST_CALLS, MOST_CALLS, SECONDS = 5, 200, 1.0
NEVER_RAN = 1e-9  # the seconds of a launch that took none, so that they can be divided by


def launch_seconds(count: int, call: Callable[[Any], Any]) -> list[float]:
    """The median seconds of each launch, over several calls. `call` fills an array with each launch's nanoseconds."""
    return _measure(count, call)[0]


def _measure(count: int, call: Callable[[Any], Any]) -> tuple[list[float], list[int]]:
    """Each launch's median seconds, and its tiles."""
    samples: list[LaunchTimes] = []
    end = time.perf_counter() + SECONDS
    while len(samples) < LEAST_CALLS or (len(samples) < MOST_CALLS and time.perf_counter() < end):
        samples.append(LaunchTimes.zeros(count))
        call(samples[-1])
    seconds = [max(float(nanoseconds) * 1e-9, NEVER_RAN) for nanoseconds in np.median(samples, axis=0)]
    return seconds, samples[-1].tiles.tolist()


@dataclass(frozen=True)
class KernelTime:
    launch: Launch  # the kernel's first launch
    launches: int
    seconds: float  # of all its launches in one call
    is_simulated: bool = False
    tiles: int = 1  # the most independent pieces that its slowest launch has for the CPU's threads

    @property
    def gflops(self) -> float | None:
        """The speed of a contraction of known size, in GFLOP/s, or None for any other kernel."""
        if "contraction" not in self.launch.kernel or "?" in self.launch.loops:
            return None
        return 2e-9 * math.prod(map(int, self.launch.loops.split("x"))) * self.launches / self.seconds


@dataclass(frozen=True)
class Profile:
    kernels: tuple[KernelTime, ...]  # the slowest first
    simulation: Simulation | None = None  # of one call, if the target's device is simulated

    @staticmethod
    def measure(
        launches: Sequence[Launch], call: Callable[[Any], Any], simulation: Simulation | None = None
    ) -> "Profile":
        grouped: dict[str, list[tuple[Launch, float, int]]] = {}
        for launch, seconds, tiles in zip(launches, *_measure(len(launches), call)):
            if seconds > NEVER_RAN:  # as a kernel's other version does not, or a branch that is not taken
                grouped.setdefault(launch.kernel, []).append((launch, seconds, max(tiles, 1)))
        simulated = {launches[number].kernel for number in simulation.seconds} if simulation else set()
        kernels = [
            KernelTime(own[0], len(own), sum(seconds), name in simulated, tiles[seconds.index(max(seconds))])
            for name, rows in grouped.items()
            for own, seconds, tiles in [zip(*rows)]
        ]
        return Profile(tuple(sorted(kernels, key=lambda kernel: -kernel.seconds)), simulation)

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Write what a simulated device did, as JSON that Perfetto opens."""
        if not self.simulation:
            raise InputError("only a target whose device is simulated, such as `npu`, has a timeline")
        with replacing(Path(path)) as file:
            file.write(json.dumps(self.simulation.trace()).encode())

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"{'kernel':<20}{'loops':<24}{'launches':>8}{'tiles':>8}{'ms':>9}{'share':>7}{'GFLOP/s':>9}  source"]
        for kernel in self.kernels:
            rate = f"{kernel.gflops:.0f}" if kernel.gflops else ""
            lines.append(
                f"{kernel.launch.kernel:<20}{kernel.launch.loops:<24}{kernel.launches:>8}{kernel.tiles:>8}"
                f"{kernel.seconds * 1e3:>9.3f}{kernel.seconds / self.seconds:>7.1%}{rate:>9}  "
                f"{PurePath(kernel.launch.source).name}{' (simulated)' * kernel.is_simulated}"
            )
        total = f"{'total':<60}{self.seconds * 1e3:>9.3f}"
        return "\n".join(
            [*lines, *([f"{total} (partly simulated)", str(self.simulation)] if self.simulation else [total])]
        )
