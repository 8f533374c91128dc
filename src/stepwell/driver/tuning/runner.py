"""Run one candidate program on a workload: check its results, and time it."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from stepwell.driver.tolerances import TOLERANCES
from stepwell.errors import InputError, RunError
from stepwell.runtime import arrays
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.executable import abilities_of, load_executable
from stepwell.runtime.workload import Call, Workload

NARROW_TOLERANCE = 2e-2  # with a `precision`, where the last bit of a sum can decide a later rounding
BURST_SECONDS, MOST_CALLS = 0.015, 50  # for which one program runs in each of its turns


class Timing(NamedTuple):
    seconds: float
    launches: Any  # the seconds of each


class Runner:
    """One candidate program, with memory of its own for the inputs and the results of the workload's calls."""

    def __init__(self, artifact: Artifact, constants: Sequence[Bytes], workload: Workload, like: Self | None) -> None:
        """`like` is a program whose weights are prepared in the same way, and are then shared."""
        self.artifact, self._workload, self._executable = artifact, workload, load_executable(artifact)
        sources = [*workload.weights, *constants]
        self._weights: Any = like._weights if like else self._executable.prepare(sources, True, workload.threads)
        self._calls = [self._placed(call) for call in workload.calls]

    def _placed(self, call: Call) -> tuple[Call, list[Bytes], list[Bytes]]:
        """A call with its inputs and its results. An input that the program may write over is a copy."""
        inputs, sizes = list(call.inputs), self._executable.sizes(call.symbols)
        results = [self._result(number, shape) for number, shape in enumerate(sizes.outputs)]
        for new, old in abilities_of(self._executable).overwrites:
            inputs[old] = results[new]
        return call, inputs, results

    def _result(self, number: int, shape: tuple[int, ...]) -> Bytes:
        return arrays.allocate(math.prod(shape) * self._element_type(number).itemsize)

    def run(self, times: Any = None) -> float:
        """Make all the calls, and return their seconds."""
        total, executable = 0.0, self._executable
        for call, inputs, results in self._calls:
            for own, given in zip(inputs, call.inputs):
                if own is not given:
                    own[:] = given

            def allocate(number: int, shape: tuple[int, ...]) -> int:
                results[number] = self._result(number, shape)
                return results[number].ctypes.data

            sizes, addresses = executable.sizes(call.symbols), [block.ctypes.data for block in (*inputs, *results)]
            for number, shape in enumerate(sizes.outputs):  # a size from data may have left one too small for the guess
                if len(results[number]) < math.prod(shape) * self._element_type(number).itemsize:
                    addresses[len(inputs) + number] = allocate(number, shape)
            start = time.perf_counter()
            executable.run(sizes, addresses, allocate, self._weights, self._workload.threads, times)
            total += time.perf_counter() - start
        return total

    def _element_type(self, number: int) -> np.dtype[Any]:
        """The type of a result's elements in compiled code, where a complex number is two real ones."""
        return np.empty(0, arrays.numpy_dtype(self._workload.result_types[number])).real.dtype

    def results(self) -> list[Any]:
        self.run()
        types = list(map(self._element_type, range(len(self._workload.result_types))))
        return [block.view(type) for _, _, results in self._calls for block, type in zip(results, types)]

    def agrees_with(self, expected: Sequence[Any], least_tolerance: float) -> bool:
        try:
            return all(_is_close(a, b, least_tolerance) for a, b in zip(self.results(), expected))
        except (InputError, RunError):
            return False

    def burst(self) -> Timing:
        """Time a few calls, after one that leaves the caches as this program does."""
        count = max(1, min(MOST_CALLS, round(BURST_SECONDS / self.run())))
        times = np.zeros((count, len(self.artifact.main.launches)), np.int64)
        seconds = [self.run(row) for row in times]
        if self.artifact.device != "cpu":  # a timed call also copies, and waits after each launch
            seconds = list(times.sum(axis=1) * 1e-9)
        return Timing(statistics.median(seconds), np.median(times, axis=0) * 1e-9)


def _is_close(actual: Any, expected: Any, least_tolerance: float) -> bool:
    if actual.shape != expected.shape or expected.dtype.name not in TOLERANCES:
        return bool(actual.tobytes() == expected.tobytes())
    share = max(TOLERANCES[expected.dtype.name], least_tolerance)
    if expected.itemsize < 4:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(actual, expected, rtol=0, atol=share * largest, equal_nan=True))
