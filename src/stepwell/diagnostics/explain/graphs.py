"""Run a model, and keep what the page needs of each graph that is compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from stepwell.diagnostics.explain.survey import Survey, SurveyJob
from stepwell.driver.workers.lowering import Settings
from stepwell.driver.workers.pool import run_jobs
from stepwell.frontends.model import Model
from stepwell.runtime.caller import Caller
from stepwell.runtime.executable import load_executable
from stepwell.runtime.profile import launch_seconds
from stepwell.runtime.saved import Saved


@dataclass(frozen=True)
class Graph:
    survey: Survey
    seconds: list[float]  # of each launch


def whole_graph(model: Model, settings: Settings, parts: Saved, inputs: Sequence[Any], threads: int) -> Graph:
    """`inputs` are flat."""
    executable = load_executable(parts.artifact)
    signature = replace(parts.signature, assemble=lambda outputs, sizes: sizes)
    caller = Caller(signature, executable, executable.prepare(parts.weights, snapshot=True, threads=threads))
    values = [*inputs, *parts.typed_state().values()]
    (survey,) = run_jobs([SurveyJob(model.bytecode, settings, caller.call(values, threads))])
    return Graph(survey, launch_seconds(len(survey.launches), lambda times: caller.call(values, threads, times)))
