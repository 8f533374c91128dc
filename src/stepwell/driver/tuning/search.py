"""The search: first the graph's choices, and then the schedules of the costliest kernels, all side by side.

A candidate is a whole program, in which each of those kernels has one change. It takes turns with the best so far, so
every kernel is timed with the caches as the model leaves them. A change is kept if its kernel is faster in two such
duels. The outcome is kept only if the whole model is then faster than with the defaults.
"""

import itertools
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from stepwell.driver.cache import Cache
from stepwell.driver.tuning.duel import Duel, is_gain, ratio
from stepwell.driver.tuning.runner import NARROW_TOLERANCE, Runner
from stepwell.driver.tuning.variants import Variants
from stepwell.driver.workers.lowering import Settings
from stepwell.graph.choices import GRAPH, PANEL, PIPELINE, WINOGRAD, choice_name
from stepwell.lowering.schedules.neighbours import Changes, Neighbours
from stepwell.runtime.artifact import Launch, Schedules
from stepwell.runtime.workload import Workload

LEAST_SHARE = 0.005  # of the model's time, for a kernel to be tuned
MOST_KERNELS = 12  # in one candidate
GRAPH_SHARE = 0.4  # of the time, at most, for the graph's choices
MOST_LOSS = 0.01  # of the whole model in one duel, which is put down to noise
PANEL_TRIALS = 3
# The turns of a duel; then the least gain that counts, and the most probability that it is chance.
QUICK, CAREFUL, FINAL = 6, 11, 31
PROMISING, KERNEL_GAIN, MODEL_GAIN = (0.015, 0.11), (0.015, 0.04), (0.005, 0.04)


@dataclass
class _Kernel:
    """How far the search of one kernel is."""

    schedule: Changes  # all the fields of its best
    codes: set[bytes]  # that have been timed
    changes: Changes = field(default_factory=dict)  # from the default to its best
    tried: list[str] = field(default_factory=list)


def _changes_of(kernels: dict[str, _Kernel]) -> Schedules:
    return {name: kernel.changes for name, kernel in kernels.items() if kernel.changes}


class Search:
    """One search for the fastest schedules of one model."""

    def __init__(
        self, bytecode: bytes, settings: Settings, workload: Workload, neighbours: Neighbours, memory: Cache
    ) -> None:
        """`memory` holds what earlier searches on this processor found, by kernel and by the graph's choice."""
        self._bytecode, self._settings, self._workload = bytecode, settings, workload
        self._neighbours, self._memory = neighbours, memory
        self._variants = Variants(bytecode, settings, {}, workload)
        self._default = self._best = self._variants.default
        self._expected = [result.copy() for result in self._default.results()]
        self._tolerance = 0 if settings.precision == "source" else NARROW_TOLERANCE
        self._kernels: dict[str, _Kernel] = {}
        self._settled: dict[str, int] = {}  # the graph's choices that have been searched
        self._deadline = math.inf
        self._is_cut_short = False
        self.candidates, self.is_exhausted = 0, False
        self.share = 1.0  # of the default's time, that the best so far seems to take

    def steps(self, seconds: float) -> Iterator[None]:
        """Search for a while. Between any two steps, and if one is interrupted, `finish` has the best so far."""
        start = time.monotonic()
        reserve = min(seconds / 5, FINAL * 4 * self._default.run())  # for the last duel
        self._deadline = start + GRAPH_SHARE * seconds
        if not self._settings.schedules:  # which would name the kernels that this changes
            self._recall_graph()
            yield from self._while_there_is_time(
                itertools.chain(*map(self._single_steps, (WINOGRAD, PIPELINE)), self._panel_steps())
            )
        self._recall_kernels()
        self._deadline = start + seconds - reserve
        yield from self._while_there_is_time(self._kernel_steps())
        self.is_exhausted = not self._is_cut_short

    def _while_there_is_time(self, steps: Iterator[Callable[[], None]]) -> Iterator[None]:
        longest = 0.0
        for step in steps:
            if (start := time.monotonic()) + longest >= self._deadline:
                self._is_cut_short = True
                return
            step()
            longest = max(longest / 2, time.monotonic() - start)
            yield

    def finish(self) -> Schedules:
        """Check the best program against the default, remember what was found, and return the fields that differ."""
        changes = _changes_of(self._kernels)
        graph, best = self._variants.graph, self._variants.program_with(changes)
        is_faster = False
        if (changes or graph) and self._is_right(best):
            times = Duel.of(self._default, best, FINAL, self._deadline + 10).whole()
            self.share, is_faster = ratio(*times), is_gain(*times, *MODEL_GAIN)
        self.share = self.share if is_faster else 1.0
        # What seemed to win and is not confirmed stays as it was remembered, so that a later search can try it again.
        for name, default in self._settled.items():
            if is_faster or name not in graph:
                self._memory.put(name.encode(), {"value": graph.get(name, default)}, [])
        for name, kernel in self._kernels.items():
            if kernel.tried and (is_faster or not kernel.changes) and (part := self._variants.part_of(name)):
                self._memory.put(part.key, {"changes": kernel.changes, "tried": kernel.tried}, [])
        return changes | ({GRAPH: dict(graph)} if graph else {}) if is_faster else {}

    def _is_right(self, runner: Runner) -> bool:
        return runner.agrees_with(self._expected, self._tolerance)

    # ---- The graph's choices.

    def _recall_graph(self) -> None:
        for kind in (WINOGRAD, PIPELINE, PANEL):  # the first decides what others there are
            offered = self._open_choices(kind)
            known = {name: entry[0]["value"] for name in offered if (entry := self._memory.get(name.encode()))}
            self._settled |= {name: offered[name][0] for name in known}
            if others := {name: value for name, value in known.items() if value in offered[name][1:]}:
                self._variants = self._with_graph(others)
                self._best = self._variants.default

    def _open_choices(self, kind: str) -> dict[str, list[int]]:
        offered = self._variants.offered.items()
        return {name: values for name, values in offered if name.startswith(kind) and name not in self._settled}

    def _with_graph(self, changed: dict[str, int]) -> Variants:
        self.candidates += len(changed)
        return Variants(self._bytecode, self._settings, self._variants.graph | changed, self._workload)

    def _adopt_if_faster(self, changed: dict[str, int]) -> None:
        other = self._with_graph(changed)
        if self._is_right(other.default):
            times = Duel.of(self._best, other.default, 2 * CAREFUL, self._deadline).whole()
            if is_gain(*times, *MODEL_GAIN):
                self._variants, self._best, self.share = other, other.default, self.share * ratio(*times)

    def _single_steps(self, kind: str) -> Iterator[Callable[[], None]]:
        for name, (default, *others) in self._open_choices(kind).items():
            for value in others:
                yield lambda: self._adopt_if_faster({name: value})
            self._settled[name] = default

    def _panel_steps(self) -> Iterator[Callable[[], None]]:
        """Try another width for every product at once, since each one's launches show its own gain."""
        shares = self._shares(lambda launch: choice_name(PANEL, launch.loops))
        offered = {
            name: values for name, values in self._open_choices(PANEL).items() if shares[name] >= 2 * LEAST_SHARE
        }
        best: dict[str, tuple[float, int]] = {}

        def attempt(widths: dict[str, int]) -> None:
            if self._is_right((other := self._with_graph(widths)).default):
                duel = Duel.of(self._best, other.default, CAREFUL, self._deadline)
                for name, width in widths.items():
                    if is_gain(
                        *(times := duel.part(lambda launch: name == choice_name(PANEL, launch.loops))), *KERNEL_GAIN
                    ):
                        best[name] = min(best.get(name, (1, 0)), (ratio(*times), width))

        for rank in range(1, PANEL_TRIALS + 1):
            if widths := {name: values[rank] for name, values in offered.items() if rank < len(values)}:
                yield lambda: attempt(widths)
        self._settled |= {name: values[0] for name, values in offered.items()}
        if best:
            self._deadline = math.inf  # it would be a waste not to finish
            yield lambda: self._adopt_if_faster({name: width for name, (_, width) in best.items()})

    # ---- The kernels' schedules.

    def _shares(self, name_of: Callable[[Launch], str]) -> dict[str, float]:
        """The share of the best program's time that the launches with each name take, the largest first."""
        seconds = np.median([self._best.burst().launches for _ in range(3)], axis=0)
        shares: dict[str, float] = defaultdict(float)
        for launch, own in zip(self._best.artifact.main.launches, seconds):
            shares[name_of(launch)] += own / max(seconds.sum(), 1e-9)
        return defaultdict(float, sorted(shares.items(), key=lambda item: -item[1]))

    def _recall_kernels(self) -> None:
        variants, kernels = self._variants, {}
        for name, share in self._shares(lambda launch: launch.kernel).items():
            if (part := variants.part_of(name)) and ((entry := self._memory.get(part.key)) or share >= LEAST_SHARE):
                known = (entry[0]["changes"], entry[0]["tried"]) if entry else ()
                kernels[name] = _Kernel(variants.defaults[name], {variants.code_of(name)}, *known)
        changes = _changes_of(kernels)
        for name, outcome in variants.compile_kernels(changes).items():
            (kernels[name].schedule,) = outcome.schedules.values()
        self._kernels, self._best = kernels, variants.program_with(changes)

    def _untried(self, kernel: _Kernel) -> Changes | None:
        merged = (kernel.changes | changes for changes in self._neighbours(kernel.schedule))
        return next((changes for changes in merged if json.dumps(changes, sort_keys=True) not in kernel.tried), None)

    def _kernel_steps(self) -> Iterator[Callable[[], None]]:
        while waiting := [name for name, kernel in self._kernels.items() if self._untried(kernel)]:
            yield lambda: self._try_changes(waiting[:MOST_KERNELS])

    def _try_changes(self, names: list[str]) -> None:
        wanted = {name: changes for name in names if (changes := self._untried(self._kernels[name]))}
        outcomes = self._variants.compile_kernels(wanted)
        fresh = {name: wanted[name] for name, new in outcomes.items() if new.code not in self._kernels[name].codes}
        self.candidates += len(fresh)
        if fresh and not self._is_right(self._with_changes(fresh)):
            fresh = {
                name: changes for name, changes in fresh.items() if self._is_right(self._with_changes({name: changes}))
            }
        for turns, bar in ((QUICK, PROMISING), (CAREFUL, KERNEL_GAIN)):
            if fresh:
                duel = Duel.of(self._best, self._with_changes(fresh), turns, self._deadline)
                fresh = {
                    name: c
                    for name, c in fresh.items()
                    if is_gain(*duel.part(lambda launch: launch.kernel == name), *bar)
                }
        # A kernel can gain at the cost of the next, as by leaving its results in another core's cache.
        if fresh and ratio(*duel.whole()) < 1 + MOST_LOSS:
            self._best, self.share = self._with_changes(fresh), self.share * ratio(*duel.whole())
            for name, changes in fresh.items():
                self._kernels[name].changes, (self._kernels[name].schedule,) = (
                    changes,
                    outcomes[name].schedules.values(),
                )
        for name, changes in wanted.items():
            self._kernels[name].tried.append(json.dumps(changes, sort_keys=True))
            self._kernels[name].codes.update([outcomes[name].code] if name in outcomes else [])

    def _with_changes(self, changed: Schedules) -> Runner:
        return self._variants.program_with(_changes_of(self._kernels) | changed)
