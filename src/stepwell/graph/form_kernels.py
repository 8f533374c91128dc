"""The `kernels` stage: the shared passes, in order."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.graph.accelerator import Accelerator
from stepwell.graph.choices import Choices
from stepwell.graph.form_dots import form_dots
from stepwell.graph.fuse_elementwise import fuse_elementwise
from stepwell.graph.group_kernels import Grouping, group_kernels
from stepwell.graph.hoist_weights import hoist_weights, lift_from_regions
from stepwell.graph.inline_layers import inline_layers
from stepwell.graph.integer_products import integer_products
from stepwell.graph.lay_out import lay_out
from stepwell.graph.many_blocks.distinct_positions import mark_distinct_positions
from stepwell.graph.many_blocks.locate_extrema import locate_extrema
from stepwell.graph.many_blocks.merge_sorts import merge_sorts
from stepwell.graph.many_blocks.order_scatters import order_scatters
from stepwell.graph.many_blocks.split_reductions import split_reductions
from stepwell.graph.many_blocks.split_scans import split_scans
from stepwell.graph.mask_scatters import mask_scatters
from stepwell.graph.narrow.fold_scales import fold_scales
from stepwell.graph.narrow.keep_narrow import keep_narrow
from stepwell.graph.narrow.lower_precision import lower_precision
from stepwell.graph.narrow.narrow_activations import narrow_activations
from stepwell.graph.narrow.narrow_attention import narrow_attention
from stepwell.graph.narrow.narrow_weights import narrow_weights
from stepwell.graph.narrow.read_narrow_caches import read_narrow_caches
from stepwell.graph.narrow.windows_in_floats import windows_in_floats
from stepwell.graph.offload import offload
from stepwell.graph.outline import Outliner, separate_outputs
from stepwell.graph.pack_weights import pack_weights
from stepwell.graph.preferences import (
    Preferences,
    declared_block_dots,
    declared_dot_plan,
    declared_dots,
    declared_gpu_threads,
    has_cpu_schedules,
    has_own_schedules,
)
from stepwell.graph.scatter_in_place import scatter_in_place
from stepwell.graph.select_ranks import select_ranks
from stepwell.graph.simplify import simplify
from stepwell.graph.split_attention import split_attention
from stepwell.graph.split_depth import split_depth
from stepwell.graph.transpose_operands import transpose_operands
from stepwell.graph.versions import add_versions
from stepwell.graph.widen_attention import widen_attention
from stepwell.graph.widen_sums import widen_sums
from stepwell.graph.winograd import winograd
from stepwell.graph.write_through_views import write_through_views
from stepwell.ir.analysis.dots import LEAST_SPEED, PACKED, ProductShape
from stepwell.ir.loops.function import Function, as_scatter, regions_of
from stepwell.ir.loops.rewriting import rewrite_hosts
from stepwell.ir.stage import GraphPass, ModulePass, OutliningPass, Pass

_Step: TypeAlias = tuple[str, Callable[[Function], None], bool]  # a pass's name, its function, and whether it applies
_LIFT = "lift-from-regions"
_INLINE_LAYERS = ModulePass("inline-layers", inline_layers)
_TYPICAL = ProductShape(rows=128, line=128, depth=32, run=32)


@dataclass(frozen=True)
class Tuning:
    opt_level: int = 2
    precision: str = "source"
    without: str = ""  # a technique to leave out, to measure what it gives
    choices: Choices = field(default_factory=Choices)


def tuned_passes(
    device: str, preferences: Preferences, tuning: Tuning, accelerator: Accelerator | None = None
) -> list[Pass]:
    without, is_cpu, dots = tuning.without, has_cpu_schedules(preferences), declared_dots(preferences) or ()
    precision, gpu_threads = tuning.precision, declared_gpu_threads(preferences)
    is_gpu, is_built_in = bool(gpu_threads), has_own_schedules(preferences)
    writes_in_place = device == "cpu" or is_gpu
    if precision != "source" and not is_cpu:
        raise UnsupportedError(f"precision={precision!r} is not supported on this target; convert the model")
    # The dot product of bf16 flushes denormals, so level 1 uses it only if that precision was asked for.
    dots = [left for left in dots if left != "bf16" or tuning.opt_level > 1 or precision == "bf16"]

    def fold_views(function: Function) -> None:
        """Fold views into their readers. Sorts and scatters go first, since `simplify` dissolves their views."""
        if is_cpu:
            select_ranks(function)
        if writes_in_place:
            write_through_views(function)
        simplify(function)

    use_winograd = partial(
        winograd, preferences=preferences, choices=tuning.choices, allows_large_tiles=tuning.opt_level > 2
    )
    lays_out = without != "layout"
    byte = next((left for left in dots if left != "bf16"), "i8")
    # An accelerator takes bytes on both sides, so beside one `precision` makes no wider integers.
    narrow_dots = [left for left in dots if left == "bf16" or (not accelerator and _has_fast_dot(preferences, left))]
    quantizes = precision in ("int8", "int4")
    block_dots = [
        types for types in declared_block_dots(preferences) if quantizes and _has_fast_dot(preferences, types.lhs)
    ]
    choosing_types: list[_Step] = [
        ("simplify", fold_views, True),
        ("mark-distinct-positions", mark_distinct_positions, is_gpu),
        ("locate-extrema", locate_extrema, is_gpu),
        ("merge-sorts", merge_sorts, is_gpu),
        ("simplify-again", simplify, is_gpu),  # an extremum may now be computed twice, and a sort's order is a view
        (
            "lower-precision",
            partial(lower_precision, precision=precision, dots=narrow_dots, preferences=preferences),
            is_cpu,
        ),
        ("integer-products", partial(integer_products, left=byte, accelerator=accelerator), is_cpu),
    ]
    arranging: list[_Step] = [
        ("fuse-elementwise", fuse_elementwise, without != "fusion"),
        ("read-narrow-caches", read_narrow_caches, is_built_in and without != "fusion"),
        ("mask-scatters", mask_scatters, writes_in_place),
        ("lay-out", partial(lay_out, preferences=preferences), lays_out),
        # All of these need to know which loop is innermost.
        ("winograd", use_winograd, is_cpu and lays_out and tuning.opt_level > 1 and precision != "int4"),
        ("fold-scales", partial(fold_scales, may_fold_floats=precision != "source"), is_cpu),
        (
            "narrow-attention",
            narrow_attention,
            precision == "bf16" and "bf16" in dots and _has_fast_dot(preferences, "bf16"),
        ),
        ("narrow-activations", narrow_activations, is_cpu and precision != "source"),
        ("transpose-operands", partial(transpose_operands, preferences=preferences), lays_out),
        ("split-reductions", partial(split_reductions, threads=gpu_threads), is_gpu),
        ("split-scans", partial(split_scans, threads=gpu_threads), is_gpu),
        ("order-scatters", partial(order_scatters, threads=gpu_threads), is_gpu),
        ("split-depth", partial(split_depth, preferences=preferences), is_cpu and lays_out and precision == "source"),
        ("narrow-weights", partial(narrow_weights, precision=precision), is_cpu and precision != "source"),
        (
            "keep-narrow",
            partial(keep_narrow, preferences=preferences, block_dots=block_dots),
            is_built_in and lays_out,
        ),
        ("form-dots", partial(form_dots, dots=dots, preferences=preferences), is_cpu and lays_out),
        ("pack-weights", partial(pack_weights, preferences=preferences, choices=tuning.choices), lays_out),
        ("windows-in-floats", windows_in_floats, is_cpu and lays_out),
        ("widen-attention", widen_attention, is_gpu),
        ("split-attention", split_attention, is_built_in and without != "fusion"),
    ]
    if accelerator:
        placing = OutliningPass("offload", partial(offload, accelerator=accelerator))
        optimizing = [*_everywhere("narrow-regions", choosing_types), placing, *_everywhere(_LIFT, arranging)]
    else:
        optimizing = _everywhere(_LIFT, choosing_types + arranging)

    def group(function: Function) -> Grouping:
        grouping = (
            Grouping.apart(function) if without == "fusion" else group_kernels(function, preferences, tuning.choices)
        )
        return replace(grouping, groups=scatter_in_place(function, grouping.groups, over_inputs=writes_in_place))

    return [
        *optimizing,
        GraphPass("hoist-weights", hoist_weights),
        ModulePass("outline", partial(_outline, device=device, group=group, has_versions=is_built_in and not without)),
        _INLINE_LAYERS,
    ]


def _has_fast_dot(preferences: Preferences, left: str) -> bool:
    """Whether a typical product is worth narrowing for the dot product that takes a type on its left."""
    candidates = (types for types in PACKED if types.lhs == left)
    return any(declared_dot_plan(preferences, types, _TYPICAL).speed >= LEAST_SPEED for types in candidates)


def _everywhere(name: str, steps: list[_Step]) -> list[Pass]:
    """The steps that apply, as passes on `main`, after a pass of the given name that runs them on each region."""
    passes = [GraphPass(step_name, run) for step_name, run, applies in steps if applies]

    def optimize(region: Function) -> None:
        lift_from_regions(region, optimize)
        for step in passes:
            step.run(region)

    return [GraphPass(name, partial(lift_from_regions, optimize=optimize)), *passes]


def plain_passes(device: str) -> list[Pass]:
    """The passes of `opt_level=0`, which make one kernel of each operation, just as the front end left it."""

    def group(function: Function) -> Grouping:
        widen_sums(function)
        return Grouping.apart(function)

    return [ModulePass("outline", partial(_outline, device=device, group=group)), _INLINE_LAYERS]


def _outline(module: ir.Module, device: str, group: Callable[[Function], Grouping], has_versions: bool = False) -> None:
    outliner = Outliner(module, device)

    def finish_version(version: Function) -> None:
        simplify(version)
        split_attention(version)
        separate_outputs(version)
        outliner.outline(version, group(version))

    def outline(function: Function, hands_on: bool = False) -> None:
        separate_outputs(function, hands_on)
        for node in function.nodes:
            # Outside loops and away from writes a branch keeps its copy, which as a kernel uses all the threads.
            writes = any(as_scatter(inner) for region in regions_of(node) for inner in region.walk())
            for region in regions_of(node):
                outline(region, hands_on or writes or region.is_loop_body)
        launched = outliner.outline(function, group(function))
        if has_versions:
            add_versions(function, launched, finish_version)

    rewrite_hosts(module, outline)
