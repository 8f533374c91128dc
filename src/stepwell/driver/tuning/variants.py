"""Build a model's program with other choices, compiling only the kernels that differ."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stepwell.driver import compilation
from stepwell.driver.tuning.runner import Runner
from stepwell.driver.workers.job import PART, PROGRAM, Job, Outcome
from stepwell.driver.workers.lowering import Settings
from stepwell.driver.workers.parts import Part
from stepwell.driver.workers.pool import run_jobs
from stepwell.driver.workers.step import Announce
from stepwell.errors import InputError
from stepwell.graph.choices import GRAPH
from stepwell.lowering.schedules.neighbours import Changes
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.workload import Workload


@dataclass(frozen=True)
class _Attempt:
    """A job whose schedule may be illegal. It then gives None."""

    job: Job

    def run(self, announce: Announce) -> Outcome | None:
        try:
            return self.job.run(announce)
        except InputError:
            return None


class Variants:
    """The programs that share their graph's choices, and so their kernels' names and their prepared weights."""

    def __init__(self, bytecode: bytes, settings: Settings, graph: Mapping[str, int], workload: Workload) -> None:
        self._workload = workload
        given: Schedules = {GRAPH: dict(graph)} if graph else settings.schedules  # the graph is tuned only if none are
        self._settings, progress = replace(settings, schedules=given, has_other_kernels=True), compilation.Progress()
        self._whole = whole = compilation.run(Job(bytecode, self._settings, PROGRAM), progress)
        if not whole.parts:
            raise InputError("option 'tune' needs the model, or a dump of stage `kernels` or an earlier one")
        self.offered = whole.offered
        self.graph = {name: value for name, value in graph.items() if name in whole.offered}  # one may remove another
        self._code, self.defaults = compilation.compile_parts(whole.parts, settings, progress)
        # A kernel that is compiled together with the host function is too small to matter.
        self._places = {name: place for place, part in enumerate(whole.parts) if place for name in part.names}
        self._outcomes: dict[tuple[str, str], Outcome | None] = {}
        self.default = self._loaded(self._code, None)

    def part_of(self, kernel: str) -> Part | None:
        """The part that a kernel is, or None if it is not to be tuned."""
        is_free = kernel in self._places and kernel in self.defaults and kernel not in self._settings.schedules
        return self._whole.parts[self._places[kernel]] if is_free else None

    def compile_kernels(self, wanted: Mapping[str, Changes]) -> dict[str, Outcome]:
        """The code and the whole schedule of some kernels with changed fields, but for those that are illegal."""
        keys = {kernel: (kernel, json.dumps(changes, sort_keys=True)) for kernel, changes in wanted.items()}
        missing = [kernel for kernel, key in keys.items() if key not in self._outcomes]
        jobs = []
        for kernel in missing:
            part = self._whole.parts[self._places[kernel]]
            own = replace(self._settings, schedules={part.names[kernel]: wanted[kernel]})
            jobs.append(_Attempt(Job(part.bytecode, own, PART)))
        self._outcomes.update(zip(map(keys.__getitem__, missing), run_jobs(jobs)))
        return {kernel: outcome for kernel, key in keys.items() if (outcome := self._outcomes[key])}

    def code_of(self, kernel: str) -> bytes:
        """A kernel's code with its default schedule."""
        return self._code[self._places[kernel]]

    def program_with(self, changes: Schedules) -> Runner:
        code = self._code.copy()
        for kernel, outcome in self.compile_kernels(changes).items():
            code[self._places[kernel]] = outcome.code
        return self._loaded(code, self.default)

    def _loaded(self, code: list[bytes], like: Runner | None) -> Runner:
        assert self._whole.description
        artifact = compilation.artifact_of(self._settings.target, self._whole.description, code, {})
        return Runner(artifact, self._whole.constants, self._workload, like)
