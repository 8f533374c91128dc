"""The `torch.compile` backend."""

import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from functorch.compile import default_partition, make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from stepwell.driver import compilation
from stepwell.driver.overrides import read_overrides
from stepwell.driver.workers.pool import warm_up
from stepwell.errors import StepwellError
from stepwell.frontends.model import Model
from stepwell.frontends.pytorch import nodes, support
from stepwell.frontends.pytorch.associative_scan import expand_associative_scans
from stepwell.frontends.pytorch.decompositions import decomposition_table
from stepwell.frontends.pytorch.dropout import save_keys
from stepwell.frontends.pytorch.freezing import can_freeze
from stepwell.frontends.pytorch.mutations import updated_inputs
from stepwell.frontends.pytorch.partition import Partition, Segment
from stepwell.frontends.pytorch.segment import CompiledSegment
from stepwell.frontends.pytorch.support import HOST
from stepwell.graph.choices import GRAPH
from stepwell.options import BackendOptions
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.workload import Workload
from stepwell.targets import find_target, full_name

_dumps = itertools.count()


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compile a graph that `torch.compile` has captured. `mode` chooses among Inductor's settings, and is ignored."""
    try:
        parsed = BackendOptions.parse(options or {})
        if parsed.target is not None:
            find_target(parsed.target)
        decompositions = decomposition_table(parsed.decompositions)
        parsed = replace(parsed, schedules=read_overrides(parsed.schedules))
    except StepwellError as error:
        return _raising(error)
    if parsed.precision != "source" and not parsed.freeze:
        warnings.warn("Stepwell's `precision` narrows only frozen weights; add the option `freeze`.", stacklevel=1)
    warm_up()
    expand_associative_scans(module)
    frozen = {number for number, value in enumerate(example_inputs) if parsed.freeze and can_freeze(value)}
    # Dynamo marks the tensors that belong to a module.
    buffers = {number for number, value in enumerate(example_inputs) if hasattr(value, "_dynamo_static_input_type")}

    def forward(graph: GraphModule, inputs: Sequence[Any]) -> Any:
        if parsed.freeze:
            _warn_not_frozen()
        return _compile(graph, parsed, ())

    return aot_autograd(
        inference_compiler=lambda graph, inputs: _compile(graph, parsed, frozen, buffers, is_inference=True),
        fw_compiler=forward,
        bw_compiler=lambda graph, inputs: _compile(graph, replace(parsed, schedules=None), ()),
        partition_fn=_split_training_graph,
        decompositions=decompositions,
    )(module, example_inputs)


def _split_training_graph(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    save_keys(joint)
    return default_partition(joint, *args, **kwargs)


@functools.cache
def _warn_not_frozen() -> None:
    warnings.warn(
        "Stepwell's `freeze` does nothing for a graph that needs gradients; call the model under torch.no_grad().",
        stacklevel=1,
    )


def _raising(error: StepwellError) -> Callable[..., Any]:
    """Return a function that raises an error when the graph is called.

    Raised during compilation, the error would reach the user wrapped in one of Dynamo's.
    """

    def call(*args: Any) -> Any:
        raise error.with_traceback(None)

    return call


def _placement(graph: GraphModule, target: str | None) -> tuple[torch.device, str]:
    """Choose the device and the target for a graph. Tensors on a GPU select that GPU, and are used in place."""
    values = pytree.tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    gpu = next((value.device for value in values if isinstance(value, torch.Tensor) and value.is_cuda), None)
    family = "rocm" if torch.version.hip else "cuda"
    if gpu is None or (target is not None and find_target(target).device != family):
        return HOST, target or "cpu"
    with torch.cuda.device(gpu):
        return gpu, full_name(target or family)


def _compile(
    graph: GraphModule,
    options: BackendOptions,
    frozen: Collection[int],
    buffers: Collection[int] = (),
    is_inference: bool = False,
) -> Any:
    device, target = _placement(graph, options.target)
    # A backward pass might read an input's old value.
    partition = Partition(graph, device, updated_inputs(graph.graph) if is_inference else {})
    if partition.obstacles and options.strict:
        return make_boxed_func(_raising(support.refuse(partition.obstacles, "leave out `strict` to run it in PyTorch")))
    if partition.obstacles:
        first = {what: support.describe(node, what) for node, what in reversed(partition.obstacles.items())}
        warnings.warn(
            f"Stepwell cannot compile these operators, so they run in PyTorch: {'; '.join(reversed(first.values()))}",
            stacklevel=1,
        )
    places = {node: getattr(node.meta.get("desc"), "idx", None) for node in graph.graph.find_nodes(op="placeholder")}
    weights, held = (
        {node for node, place in places.items() if place in numbers and not nodes.symbolic_values(node)}
        for numbers in (frozen, buffers)
    )

    def compile_segment(segment: Segment) -> CompiledSegment:
        own = (
            replace(options, dump_dir=Path(options.dump_dir) / f"graph_{next(_dumps)}") if options.dump_dir else options
        )

        def build(bytecode: bytes, workload: Callable[[], Workload]) -> Artifact:
            model = Model(bytecode)
            settings = replace(compilation.settings_for(model, target, own), has_other_kernels=True)
            given = settings.schedules
            if options.tune is not None:
                from stepwell.driver.progress_bar import progress_bar
                from stepwell.driver.tuning.tune import tuned_schedules

                with progress_bar() as progress:
                    found = tuned_schedules(bytecode, settings, options.tune, workload(), progress)
                settings = replace(settings, schedules=found)
            artifact = compilation.build(model, settings).artifact
            names = {*artifact.schedules, *artifact.schedules.get(GRAPH, ()), GRAPH}
            if unknown := ", ".join(name for name in (*given, *given.get(GRAPH, ())) if name not in names):
                warnings.warn(
                    f"Stepwell's option `schedules` names {unknown}, which one graph of this model does not have; "
                    f"its kernels are {', '.join(artifact.schedules)}.",
                    stacklevel=1,
                )
            return artifact

        return CompiledSegment(segment, weights, build, options.threads, buffers=held)

    return make_boxed_func(partition.stitch(compile_segment).forward)
