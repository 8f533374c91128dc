"""Plan where in one arena each intermediate tensor lives, so that those alive at the same time do not overlap."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor, bytes_of
from stepwell.ir.loops.poly import Size
from stepwell.lowering.memory.lifetimes import Lifetimes

ALIGNMENT = 64  # a cache line, and the widest vector


def aligned(size: Size) -> Size:
    return poly.ceil_div(poly.maximum(size, 0), ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Plan:
    """Which tensors lie below which. Offsets follow from that for any sizes, so one plan serves open dimensions."""

    below: dict[Tensor, list[Tensor]]  # from the lowest tensor up

    def offsets(self, name: Callable[[Size], Size] = lambda size: size) -> tuple[dict[Tensor, Size], Size]:
        """The offsets, and the arena's size. `name` may stand a variable in for an expression, to keep them short."""
        starts: dict[Tensor, Size] = {}
        ends: dict[Tensor, Size] = {}

        # Equal layers are placed alike, so most of these questions have been asked before.
        @functools.cache
        def highest(candidates: tuple[Size, ...]) -> Size:
            top: Size = 0
            for end in candidates:
                top = name(poly.maximum(top, end))
            return top

        @functools.cache
        def end_of(start: Size, size: Size) -> Size:
            return name(start + aligned(size))

        for tensor, lower in self.below.items():
            starts[tensor] = highest(tuple(dict.fromkeys(ends[other] for other in lower)))
            ends[tensor] = end_of(starts[tensor], bytes_of(tensor))
        return starts, highest(tuple(dict.fromkeys(ends.values())))


def plan_arena(lifetimes: Lifetimes) -> Plan:
    """Place the largest tensors first, each in the lowest gap that it fits for typical sizes.

    A tensor lies above those from before the last measurement of sizes, whose places must not depend on that.
    """
    spans = lifetimes.spans
    size = {tensor: max(1, poly.estimate(aligned(bytes_of(tensor)))) for tensor in spans}
    alive: list[list[Tensor]] = [[] for _ in range(lifetimes.steps)]
    start: dict[Tensor, int] = {}

    def steps(tensor: Tensor) -> list[list[Tensor]]:
        return alive[spans[tensor].first : spans[tensor].last + 1]

    def neighbours(tensor: Tensor) -> list[Tensor]:
        return sorted(dict.fromkeys(other for step in steps(tensor) for other in step), key=start.__getitem__)

    for tensor in sorted(spans, key=lambda tensor: (spans[tensor].phase, -size[tensor])):
        others = neighbours(tensor)
        offset = max((start[t] + size[t] for t in others if spans[t].phase < spans[tensor].phase), default=0)
        for other in others:
            if start[other] >= offset + size[tensor]:
                break
            offset = max(offset, start[other] + size[other])
        start[tensor] = offset
        for step in steps(tensor):
            step.append(tensor)
    return Plan(
        {
            tensor: [other for other in neighbours(tensor) if start[other] < start[tensor]]
            for tensor in sorted(start, key=start.__getitem__)
        }
    )


def largest_live_set(lifetimes: Lifetimes) -> int:
    """The least that any plan could need, in bytes, for typical sizes."""
    totals = [0] * lifetimes.steps
    for tensor, span in lifetimes.spans.items():
        for position in range(span.first, span.last + 1):
            totals[position] += poly.estimate(bytes_of(tensor))
    return max(totals, default=0)
