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
    scratch_bytes: int  # for each thread


@dataclass(frozen=True)
class Fallback:
    """A part of a model that runs in PyTorch or in Python."""

    what: str
    why: str
    line: str = ""
    layer: str = ""


def whole_graph(model: Model, settings: Settings, parts: Saved, inputs: Sequence[Any], threads: int) -> Graph:
    """Time and survey a model that was compiled as one graph. `inputs` is a flat list of arrays."""
    executable = load_executable(parts.artifact)
    signature = replace(parts.signature, assemble=lambda outputs, sizes: sizes)
    caller = Caller(signature, executable, executable.prepare(parts.weights, snapshot=True, threads=threads))
    values = [*inputs, *parts.typed_state().values()]
    symbols = caller.call(values, threads)
    (survey,) = run_jobs([SurveyJob(model.bytecode, settings, symbols)])
    seconds = launch_seconds(len(survey.launches), lambda times: caller.call(values, threads, times))
    return Graph(survey, seconds, executable.sizes(symbols).scratch_bytes)
