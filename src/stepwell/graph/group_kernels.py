"""Decide which operations share a kernel: a reduction with its epilogue, those that work row by row, and attention."""

from dataclasses import dataclass

from stepwell.graph.choices import Choices
from stepwell.graph.fuse_producers import fuse_producers
from stepwell.graph.group_attention import group_attention
from stepwell.graph.merge_products import merge_products
from stepwell.graph.preferences import Preferences, has_cpu_schedules, has_own_schedules
from stepwell.ir.analysis.two_levels import with_two_levels
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import Function, Node, Opaque
from stepwell.ir.loops.nest import Nest, nests_of, shared_rows

MOST_NESTS = 12  # bounds the time to compile one kernel


@dataclass(frozen=True)
class Grouping:
    """A function's operations, divided into those that share a kernel."""

    groups: list[list[Node]]  # in an order in which they can run
    attentions: frozenset[Node] = frozenset()  # the last operation of each group that is an attention
    stored: frozenset[Tensor] = frozenset()  # what a kernel must write to memory, even if only it reads that

    @staticmethod
    def apart(function: Function) -> "Grouping":
        """The grouping in which each operation is a kernel of its own."""
        return Grouping([[node] for node in function.nodes])


def group_kernels(function: Function, preferences: Preferences, choices: Choices | None = None) -> Grouping:
    attention = group_attention(function) if has_own_schedules(preferences) else {}
    groups: dict[int, list[Nest | Opaque]] = {}  # by the `id` of each list
    # A group runs where its last member stood, so it takes no more members once anything else has read from it.
    growing: dict[Tensor, list[Nest | Opaque]] = {}
    items = nests_of(function)
    for item in with_two_levels(function, items) if has_cpu_schedules(preferences) else items:
        inputs = item.inputs if isinstance(item, Opaque) else [load.tensor for load in item.loads]
        sources = {id(growing[tensor]): growing[tensor] for tensor in inputs if tensor in growing}
        group: list[Nest | Opaque] = [item]
        for source in sorted(sources.values(), key=len, reverse=True):
            for tensor in _stored(source):
                del growing[tensor]
            if _fuses([*source, *group], preferences):
                del groups[id(source)]
                group = [*source, *group]
        groups[id(group)] = group
        growing.update(dict.fromkeys(_stored(group), group))
    merged = merge_products(list(groups.values())) if has_cpu_schedules(preferences) else list(groups.values())
    stored = frozenset(tensor for group in merged if id(group) not in groups for tensor in _stored(group))
    if has_cpu_schedules(preferences):
        merged = fuse_producers(function, merged, preferences.longest_fused_row(), choices or Choices())
    ordered = [
        [node for item in group for node in (item.sources if isinstance(item, Nest) else attention.get(item, [item]))]
        for group in merged
    ]
    return Grouping(ordered, frozenset(group[-1] for group in attention.values()), stored)


def _stored(group: list[Nest | Opaque]) -> list[Tensor]:
    return [store.tensor for nest in group if isinstance(nest, Nest) for store in nest.stores]


def _fuses(items: list[Nest | Opaque], preferences: Preferences) -> bool:
    nests = [item for item in items if isinstance(item, Nest)]
    rows = shared_rows(nests, has_cpu_schedules(preferences)) if len(nests) == len(items) <= MOST_NESTS else None
    if rows is None or rows == 0:
        return False
    longest = max(
        poly.estimate(poly.product(nest.sizes)) * expr.byte_width(nest.stores[0].tensor.type) for nest in nests
    )
    return longest <= preferences.longest_fused_row() * poly.estimate(rows)
