"""The passes of this folder by name, in order. `threads` is how many it takes to fill the device."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from stepwell.graph.many_blocks.distinct_positions import mark_distinct_positions
from stepwell.graph.many_blocks.locate_extrema import locate_extrema
from stepwell.graph.many_blocks.merge_sorts import merge_sorts
from stepwell.graph.many_blocks.order_scatters import order_scatters
from stepwell.graph.many_blocks.split_reductions import split_reductions
from stepwell.graph.many_blocks.split_scans import split_scans
from stepwell.graph.simplify import simplify
from stepwell.ir.loops.function import Function

Steps: TypeAlias = list[tuple[str, Callable[[Function], None]]]


def before_fusion(threads: int) -> Steps:
    """The passes that run right after `simplify`."""
    return [
        ("mark-distinct-positions", mark_distinct_positions),
        ("locate-extrema", locate_extrema),
        ("merge-sorts", merge_sorts),
        ("simplify-again", simplify),  # an extremum may now be computed twice, and a sort's order is a view
    ]


def after_layout(threads: int) -> Steps:
    """The passes that need to know which loop is innermost."""
    return [
        ("split-reductions", partial(split_reductions, threads=threads)),
        ("split-scans", partial(split_scans, threads=threads)),
        ("order-scatters", partial(order_scatters, threads=threads)),
    ]
