"""Fill in `page.html`. Names from a model reach it only through Jinja's escaping, or as JSON that is shown as text."""

import linecache
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from stepwell.diagnostics.explain.graphs import Graph
from stepwell.diagnostics.explain.limits import Limits
from stepwell.runtime.executable import find_runtime
from stepwell.targets import find_target

CONTEXT_LINES = 3
PAGE_MARK = " · Stepwell</title>".encode()  # tells a page that was written here


def page(title: str, target: str, threads: int, graphs: Sequence[Graph], fallbacks: Sequence[tuple[str, str]]) -> str:
    device, stayed = find_target(target).device, {}
    limits, arenas = Limits(threads) if device == "cpu" else None, []
    is_simulated = hasattr(find_runtime(device), "simulation")
    launches: list[dict[str, Any]] = []
    listings: dict[str, list[tuple[str, str]]] = {}
    slow: dict[str, str] = {}
    copies = []
    for number, graph in enumerate(graphs):
        survey, prefix, first = graph.survey, f"{number + 1}/" * (len(graphs) > 1), len(launches)
        for launch, seconds in zip(survey.launches, graph.seconds):
            least, bound = limits.least_seconds(launch.flops, launch.bytes) if limits else (0, "")
            places = list(dict.fromkeys(line for _, line in launch.origins if line))
            own = {"kernel": prefix + launch.kernel, "seconds": seconds, "share": least / seconds, "bound": bound}
            own["simulated"] = is_simulated and launch.device != "cpu"
            if launch.stays:
                stayed[own["kernel"]] = launch.stays
            own["label"] = Path(places[0]).name if places else next((name for name, _ in launch.origins), "")
            own["operators"] = list(dict.fromkeys(name for name, _ in launch.origins if name))
            launches.append(asdict(launch) | own | {"excerpts": _excerpts(places)})
        listings |= {prefix + name: list(texts.items()) for name, texts in survey.listings.items()}
        slow |= {prefix + name: reason for name, reason in survey.slow.items()}
        copies += survey.copies
        size = max((block.offset + block.bytes for block in survey.arena), default=0)
        arenas.append({"blocks": survey.arena, "steps": survey.steps, "size": size, "first": first})
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(template).render(
        title=title,
        target=target,
        threads=threads,
        gflops=limits and limits.gflops,
        launches=launches,
        listings=listings,
        arenas=arenas,
        slow=slow,
        stayed=stayed,
        is_simulated=is_simulated,
        copies=copies,
        fallbacks=fallbacks,
    )


def _excerpts(places: Sequence[str]) -> list[dict[str, Any]]:
    """The lines around some places, by file. A model may name any file, so only source files are read."""
    marked: dict[str, set[int]] = {}
    for file, _, line in (place.rpartition(":") for place in places):
        marked.setdefault(file, set()).add(int(line))
    found = []
    for file, numbers in marked.items():
        is_source = Path(file).suffix.lower() in (".py", ".mlir") and Path(file).is_file()
        near = sorted({n + offset for n in numbers for offset in range(-CONTEXT_LINES, CONTEXT_LINES + 1)})
        texts = ((n, linecache.getline(file, n) if is_source else "") for n in near)
        found.append(
            {"file": file, "lines": [(n, t.rstrip()[:200], n in numbers) for n, t in texts if t or n in numbers]}
        )
    return found
