"""A PyTorch model that cannot be compiled whole, as `torch.compile` would run it: in graphs, with PyTorch between."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from stepwell.diagnostics.explain.graphs import Graph
from stepwell.diagnostics.explain.survey import SurveyJob
from stepwell.driver import compilation
from stepwell.driver.workers.lowering import Settings
from stepwell.driver.workers.pool import run_jobs
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch import nodes
from stepwell.frontends.pytorch.decompositions import decomposition_table
from stepwell.frontends.pytorch.partition import Partition, Segment
from stepwell.frontends.pytorch.segment import CompiledSegment
from stepwell.frontends.pytorch.tracing import load_exported
from stepwell.runtime.profile import launch_seconds


def partial_graphs(
    source: Any, inputs: Any, settings: Settings, threads: int
) -> tuple[list[Graph], list[tuple[str, str]]]:
    """Also gives what ran in PyTorch, with its source line."""
    source = load_exported(source) if isinstance(source, Path) else source
    if isinstance(source, torch.export.ExportedProgram):
        source, inputs = source.module(), inputs or source.example_inputs[1] or source.example_inputs[0]
    calls: dict[CompiledSegment, Sequence[Any]] = {}
    obstacles: dict[tuple[str, str], None] = {}

    def compile_segment(segment: Segment) -> Any:
        compiled = CompiledSegment(segment, (), lambda code: compilation.build(Model(code), settings).artifact, threads)
        return lambda *args: compiled(*calls.setdefault(compiled, args)) if compiled not in calls else compiled(*args)

    def compile_graph(graph: Any, examples: Any) -> Any:
        partition = Partition(graph)
        for node, what in partition.obstacles.items():
            obstacles[what, ":".join(map(str, nodes.source_line(node) or ()))] = None
        return make_boxed_func(partition.stitch(compile_segment).forward)

    backend = aot_autograd(fw_compiler=compile_graph, decompositions=decomposition_table(None))
    inputs = torch.utils._pytree.tree_map(lambda x: torch.tensor(x) if type(x).__module__ == "numpy" else x, inputs)
    with torch.no_grad():
        compiled = torch.compile(source, backend=backend)
        compiled(**inputs) if isinstance(inputs, Mapping) else compiled(*inputs)
    surveys = run_jobs([SurveyJob(its.bytecode, settings, its.last_sizes.symbols) for its in calls if its.last_sizes])

    def timed(segment: CompiledSegment, times: Any) -> None:
        segment(*calls[segment], times=times)

    seconds = (launch_seconds(len(s.launches), functools.partial(timed, its)) for its, s in zip(calls, surveys))
    return list(map(Graph, surveys, seconds)), list(obstacles)
