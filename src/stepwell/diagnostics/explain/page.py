"""Fill in `page.html`. Names from a model reach it only through Jinja's escaping, or as JSON that is shown as text."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from importlib import resources

import jinja2

from stepwell.diagnostics.explain import words
from stepwell.diagnostics.explain.graphs import Fallback, Graph
from stepwell.diagnostics.explain.limits import Limits
from stepwell.diagnostics.explain.rows import Row, rows_of
from stepwell.runtime.executable import abilities_of, find_runtime
from stepwell.targets import find_target

PAGE_MARK = " · Stepwell</title>".encode()  # tells a page that was written here


def page(title: str, target: str, threads: int, graphs: Sequence[Graph], fallbacks: Sequence[Fallback]) -> str:
    is_simulated = abilities_of(find_runtime(find_target(target).device)).simulation is not None
    uses_cpu = any(launch.device == "cpu" for graph in graphs for launch in graph.survey.launches)
    limits = Limits.measure(target, threads) if uses_cpu else None
    rows: list[Row] = []
    listings, arenas, slow = {}, [], defaultdict(list)
    for number, graph in enumerate(graphs, 1):
        prefix, first = f"{number}/" * (len(graphs) > 1), len(rows)
        rows += rows_of(graph, prefix, limits, is_simulated)
        arenas.append({"memory": graph.survey.memory, "first": first})
        for name, kernel in graph.survey.kernels.items():
            listings[prefix + name] = list(kernel.listings.items())
            if kernel.slow:
                slow[kernel.slow].append(next(n for n, row in enumerate(rows) if row.kernel == prefix + name))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        each.__name__: each for each in (words.counted, words.duration, words.in_bytes, words.layer_label)
    }
    return environment.from_string(_resource("page.html")).render(
        style=_resource("page.css"),
        script=_resource("page.js"),
        title=title,
        target=target,
        threads=threads,
        has_limits=any(row.share is not None for row in rows),
        is_simulated=is_simulated,
        rows=rows,
        data={"launches": [asdict(row) for row in rows], "listings": listings},
        kernel_count=len(listings),
        slowest=max(range(len(rows)), key=lambda number: rows[number].seconds, default=None),
        costliest=_costliest_kernel(rows),
        arenas=arenas,
        scratch_bytes=threads * sum(graph.scratch_bytes for graph in graphs),
        slow=slow,
        copies=[copy for graph in graphs for copy in graph.survey.copies],
        fallbacks=fallbacks,
    )


def _costliest_kernel(rows: Sequence[Row]) -> list[int]:
    """The numbers of the launches of the kernel that takes the most time in all."""
    totals: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        totals[row.kernel] += row.seconds
    kernel = max(totals, key=totals.__getitem__, default=None)
    return [number for number, row in enumerate(rows) if row.kernel == kernel]


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
