"""A PyTorch model that cannot be compiled whole, as `torch.compile` would run it: in graphs, with PyTorch between."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from stepwell.diagnostics.explain.graphs import Fallback, Graph
from stepwell.diagnostics.explain.survey import Survey, SurveyJob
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

_IN_PYTORCH = "Left to PyTorch by torch.compile, and not timed here. stepwell.compile refuses the model."
_IN_PYTHON = "torch.compile ends a graph here, and runs Python, which is not timed here."
_NOT_WHOLE = "stepwell.compile refuses it, so it is shown as torch.compile runs it."


def partial_graphs(source: Any, inputs: Any, settings: Settings, threads: int) -> tuple[list[Graph], list[Fallback]]:
    """Time and survey each graph that is compiled, and list what runs between them."""
    source = load_exported(source) if isinstance(source, Path) else source
    if isinstance(source, torch.export.ExportedProgram):
        source, inputs = source.module(), inputs or source.example_inputs[1] or source.example_inputs[0]
    calls: dict[CompiledSegment, Sequence[Any]] = {}
    fallbacks: dict[Fallback, None] = {}

    def build(bytecode: bytes, workload: Any) -> Any:
        return compilation.build(Model(bytecode), settings).artifact

    def compile_segment(segment: Segment) -> Any:
        compiled = CompiledSegment(segment, (), build, threads, names_layers=True)
        return lambda *args: compiled(*calls.setdefault(compiled, args)) if compiled not in calls else compiled(*args)

    def compile_graph(graph: Any, examples: Any) -> Any:
        partition = Partition(graph)
        for node, what in partition.obstacles.items():
            if node.target is torch.ops.higher_order.with_effects:  # it only wraps the operator, to keep its order
                what = nodes.operator_name(node.args[1])
            line = ":".join(map(str, nodes.source_line(node) or ()))
            fallbacks[Fallback(what, _IN_PYTORCH, line, nodes.layer_name(node))] = None
        return make_boxed_func(partition.stitch(compile_segment).forward)

    def backend(graph: Any, examples: Any) -> Any:
        if (ending := getattr(graph, "compile_subgraph_reason", None)) and ending.graph_break:
            line = "".join(f"{frame.filename}:{frame.lineno}" for frame in ending.user_stack[-1:])
            fallbacks[Fallback(ending.reason.strip().partition("\n")[0], _IN_PYTHON, line)] = None
        return aot_autograd(fw_compiler=compile_graph, decompositions=decomposition_table(None))(graph, examples)

    inputs = torch.utils._pytree.tree_map(lambda x: torch.tensor(x) if type(x).__module__ == "numpy" else x, inputs)
    with torch.no_grad():
        compiled = torch.compile(source, backend=backend)
        compiled(**inputs) if isinstance(inputs, Mapping) else compiled(*inputs)
    sizes = {segment: segment.last_sizes for segment in calls if segment.last_sizes}
    surveys = run_jobs([SurveyJob(segment.bytecode, settings, sizes[segment].symbols) for segment in sizes])

    def timed(segment: CompiledSegment, survey: Survey) -> Graph:
        seconds = launch_seconds(len(survey.launches), lambda times: segment(*calls[segment], times=times))
        return Graph(survey, seconds, sizes[segment].scratch_bytes)

    return list(map(timed, sizes, surveys)), list(fallbacks) or [Fallback("The whole model", _NOT_WHOLE)]
