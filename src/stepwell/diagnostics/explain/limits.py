"""The least time that this machine could take for a kernel: for its arithmetic, or for moving its bytes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from stepwell.diagnostics import fma_limit
from stepwell.diagnostics.explain.bandwidth import Level, bytes_per_second, memory_levels
from stepwell.diagnostics.explain.work import Work
from stepwell.lowering.description import Core
from stepwell.runtime.cores import available_cpus
from stepwell.targets.cpu.machine import NAMED, find_machine

ARITHMETIC = "arithmetic"
_BURSTS = 40


class Limit(NamedTuple):
    seconds: float
    cause: str  # `ARITHMETIC`, or the name of a level of memory
    rate: float  # operations or bytes in a second


@dataclass(frozen=True)
class Limits:
    """The best rates that this machine reaches. A typical rate would be no limit, since a kernel could beat it."""

    core: Core
    flops: float  # of f32 FMA, in a second
    levels: Sequence[Level]
    bandwidth: Callable[[Level], float]

    @classmethod
    def measure(cls, target: str, threads: int) -> Self:
        """A level of memory is measured only once some kernel needs it."""
        variant = target.removeprefix("cpu:") if target.removeprefix("cpu:") in NAMED else ""
        threads = min(threads, available_cpus())
        flops = 1e9 * fma_limit.gflops(threads, _BURSTS, f"cpu:{variant}", max)
        bandwidth = functools.cache(lambda level: bytes_per_second(level, threads))
        return cls(find_machine(variant).core, flops, memory_levels(threads), bandwidth)

    def of(self, work: Work, multiplier: str, all_cold_bytes: int) -> Limit:
        """The longest of the times that a kernel's products take, and that its bytes take at each level of memory.

        A level must supply what does not fit in the faster ones. All the weights and inputs that a call reads, which
        are `all_cold_bytes`, compete for those caches from one call to the next.
        """
        named = (each.rate for each in self.core.all_multipliers if each.name == multiplier)
        rate = self.flops * max(named, default=work.terms_per_step) * 4 / max(4, work.total_width)
        limits, faster = [Limit(work.operations / rate, ARITHMETIC, rate)], 0.0
        for level in self.levels:
            evicted = work.cold_bytes * (1 - faster / max(all_cold_bytes, 1))
            if (supplied := max(work.bytes - faster, evicted)) > 0:
                limits.append(Limit(supplied / self.bandwidth(level), level.name, self.bandwidth(level)))
            if (faster := faster + level.capacity) >= max(work.bytes, all_cold_bytes):
                break
        return max(limits)
