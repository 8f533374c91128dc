"""Time calls in interleaved rounds."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any


def time_calls(calls: Mapping[str, Callable[[], Any]], rounds: int, seconds: float) -> dict[str, list[float]]:
    """For each named call, its median seconds in every round.

    Each gets `seconds` over all the rounds, but at least one call in each.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            marks = [time.perf_counter()]
            while len(marks) < 2 or marks[-1] - marks[0] < seconds / rounds:
                call()
                marks.append(time.perf_counter())
            medians[name].append(statistics.median(end - start for start, end in itertools.pairwise(marks)))
    return medians
