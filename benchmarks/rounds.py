"""Time rivals in interleaved rounds, and repeat the rounds in which the hypervisor took the processor away."""

import os
import statistics
import time
from pathlib import Path

MOST_STOLEN = 0.02
SETTLE_SECONDS = 0.1  # for the previous rival's threads to stop spinning


def _stolen_seconds():
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


def median_seconds(call, seconds=0.4):
    """The median time of a call, after one to warm up."""
    call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def interleave(rivals, rounds):
    """Return each rival's measurements, one for each round, and the share of each round that was stolen."""
    names, done = list(rivals), []
    while sum(stolen <= MOST_STOLEN for stolen, _ in done) < rounds and len(done) < 3 * rounds:
        turn = len(done) % len(names)
        start, before, measured = time.perf_counter(), _stolen_seconds(), {}
        for name in names[turn:] + names[:turn]:
            time.sleep(SETTLE_SECONDS)
            measured[name] = rivals[name]()
        done.append(((_stolen_seconds() - before) / (time.perf_counter() - start) / os.cpu_count(), measured))
    kept = sorted(done, key=lambda pair: pair[0])[:rounds]
    return {name: [measured[name] for _, measured in kept] for name in names}, [stolen for stolen, _ in kept]
