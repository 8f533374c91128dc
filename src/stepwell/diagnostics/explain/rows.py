"""What the page says about each launch: its row of the table, and the notes beside that."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from stepwell.diagnostics.explain import words
from stepwell.diagnostics.explain.graphs import Graph
from stepwell.diagnostics.explain.limits import Limits
from stepwell.diagnostics.explain.source import excerpts
from stepwell.diagnostics.explain.survey import Kernel, KernelLaunch
from stepwell.ir.mlir.context import Origin
from stepwell.runtime.profile import NEVER_RAN


@dataclass(frozen=True)
class Row:
    kernel: str
    occurrence: int  # among the launches of its kernel, counting from 1
    label: str  # its layer, or else its source line or its node
    seconds: float
    is_simulated: bool
    share: float | None  # of its limit, if it has one
    stays: str  # why an accelerator did not take it
    notes: list[tuple[str, str]]  # paragraphs, with their headings
    fields: dict[str, Any]  # of its schedule
    excerpts: list[dict[str, Any]]
    before: list[tuple[str, str]]  # its operations at the stages before `kernels`


def rows_of(graph: Graph, prefix: str, limits: Limits | None, is_simulated: bool) -> Iterator[Row]:
    """`prefix` tells the kernels of this graph from those of others. `is_simulated` is about the target's device."""
    survey, occurrences = graph.survey, Counter[str]()
    cold_bytes = sum(launch.work.cold_bytes for launch in survey.launches if launch.work)
    for launch, seconds in zip(survey.launches, graph.seconds):
        kernel, is_on_cpu = survey.kernels[launch.kernel], launch.device == "cpu"
        occurrences[launch.kernel] += 1
        share, speed = _speed(launch, kernel, seconds, limits if is_on_cpu else None, cold_bytes)
        layers = dict.fromkeys(origin.layer for origin in launch.origins if origin.layer)
        notes = [
            ("Speed, as simulated" if is_simulated and not is_on_cpu else "Speed", speed),
            ("Schedule", _schedule(launch, kernel)),
            ("Layers", ", ".join(layers) if len(layers) > 1 else ""),
            ("Operators", ", ".join(dict.fromkeys(origin.name for origin in launch.origins if origin.name))),
            ("Why it is slow", kernel.slow),
            ("Why it stays on the CPU", launch.stays),
            ("What was fused, and why", launch.together),
            ("Why its result goes to memory", launch.alone),
        ]
        yield Row(
            prefix + launch.kernel,
            occurrences[launch.kernel],
            _label(launch.origins),
            seconds,
            is_simulated and not is_on_cpu,
            share,
            launch.stays,
            [(heading, text) for heading, text in notes if text],
            dict(kernel.schedule or kernel.tiles),
            excerpts(origin.line for origin in launch.origins if origin.line),
            [(stage, text) for stage, text in launch.before.items() if text],
        )


def _label(origins: list[Origin]) -> str:
    """The shortest name for where a launch's main operation came from."""
    labels = (words.layer_label(origin.layer) or PurePath(origin.line).name or origin.name for origin in origins)
    return re.sub(r"^node '(.+)'$", r"\1", next(labels, ""))  # which is how messages name a node of ONNX


def _schedule(launch: KernelLaunch, kernel: Kernel) -> str:
    loops = f"Its largest operation has loops of {launch.loops.replace('x', ' by ')}. " if launch.loops else ""
    if kernel.schedule:
        return loops + words.schedule_words(kernel.schedule)
    if not launch.work:
        return "It has none, since it runs as it was written."
    return loops + "Its target chooses its tiles, which cannot be edited."


def _speed(
    launch: KernelLaunch, kernel: Kernel, seconds: float, limits: Limits | None, cold_bytes: int
) -> tuple[float | None, str]:
    """A launch's share of its limit, if its work is known, and sentences about its speed."""
    took, work = f"It takes {words.duration(seconds)}", launch.work
    if seconds <= NEVER_RAN:
        return None, "It did not run for these inputs."
    if launch.is_repeated:
        return None, f"{took}. It is inside a loop whose steps are not counted, so it has no limit here."
    if not work:
        return None, f"{took}. The work of a kernel that runs as it was written is not counted."
    rates = f"{took}. {words.rate_words(work, seconds)}"
    if not limits or not work.bytes:
        return None, rates
    if work.may_skip:
        return (
            None,
            f"{rates} It may skip the blocks that its mask hides. Those are not counted, so it has no limit here.",
        )
    limit = limits.of(work, str(kernel.schedule.get("multiplier", "")), cold_bytes)
    return min(limit.seconds / seconds, 1), f"{rates} {words.limit_words(work, limit, seconds)}"
