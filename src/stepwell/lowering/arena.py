"""Plan where in one arena each intermediate tensor lives, so that those alive at the same time do not overlap."""

from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir import expr, poly
from stepwell.ir.expr import Tensor
from stepwell.ir.function import Function
from stepwell.ir.poly import Size

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned(size: Size) -> Size:
    return poly.ceil_div(poly.maximum(size, 0), ALIGNMENT) * ALIGNMENT


def bytes_of(tensor: Tensor) -> Size:
    return tensor.count * expr.byte_width(tensor.type)


@dataclass(frozen=True)
class Plan:
    """Which tensors lie below which. Offsets follow from that for any sizes, so one plan serves open dimensions."""

    below: dict[Tensor, list[Tensor]]  # from the lowest tensor up

    def offsets(self, name: Callable[[Size], Size] = lambda size: size) -> tuple[dict[Tensor, Size], Size]:
        """The offsets, and the arena's size. `name` may stand a variable in for an expression, to keep them short."""
        starts: dict[Tensor, Size] = {}
        ends: dict[Tensor, Size] = {}

        def highest(tensors: list[Tensor]) -> Size:
            top: Size = 0
            for tensor in tensors:
                top = name(poly.maximum(top, ends[tensor]))
            return top

        for tensor, lower in self.below.items():
            starts[tensor] = highest(lower)
            ends[tensor] = name(starts[tensor] + aligned(bytes_of(tensor)))
        return starts, highest(list(ends))


def lifetimes(function: Function) -> dict[Tensor, tuple[int, int]]:
    """The first and last operation at which each intermediate tensor is alive."""
    spans: dict[Tensor, tuple[int, int]] = {}
    returned = function.returned()
    for position, node in enumerate(function.nodes):
        spans.update((tensor, (spans[tensor][0], position)) for tensor in node.inputs if tensor in spans)
        spans.update((tensor, (position, position)) for tensor in node.results if tensor not in returned)
    return spans


def plan_arena(function: Function) -> Plan:
    """Place the largest tensors first, each in the lowest gap that it fits for typical sizes."""
    spans = lifetimes(function)
    size = {tensor: max(1, poly.estimate(aligned(bytes_of(tensor)))) for tensor in spans}
    alive: list[list[Tensor]] = [[] for _ in function.nodes]
    start: dict[Tensor, int] = {}

    def neighbours(tensor: Tensor) -> list[Tensor]:
        together = dict.fromkeys(other for step in alive[spans[tensor][0] : spans[tensor][1] + 1] for other in step)
        return sorted(together, key=start.__getitem__)

    for tensor in sorted(spans, key=lambda tensor: -size[tensor]):
        offset = 0
        for other in neighbours(tensor):
            if start[other] >= offset + size[tensor]:
                break
            offset = max(offset, start[other] + size[other])
        start[tensor] = offset
        for step in alive[spans[tensor][0] : spans[tensor][1] + 1]:
            step.append(tensor)
    return Plan(
        {
            tensor: [other for other in neighbours(tensor) if start[other] < start[tensor]]
            for tensor in sorted(start, key=start.__getitem__)
        }
    )


def largest_live_set(function: Function) -> int:
    """The least that any plan could need, in bytes, for typical sizes."""
    totals = [0] * len(function.nodes)
    for tensor, (first, last) in lifetimes(function).items():
        for position in range(first, last + 1):
            totals[position] += poly.estimate(bytes_of(tensor))
    return max(totals, default=0)
