"""Tell the graph passes which contractions the NPU takes, and what each would cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stepwell.sdk.patterns import Contraction, Step
from stepwell.sdk.schedules import expr, poly
from stepwell.sdk.targets import Cost
from stepwell.targets.npu.dialect import SUMS
from stepwell.targets.npu.runtime.abi import KINDS
from stepwell.targets.npu.runtime.chip import Chip
from stepwell.targets.npu.tiles import MOST_VECTORS, Problem, Window, choose_tiles


@dataclass(frozen=True)
class NpuAccelerator:
    chip: Chip
    device = "npu"
    products = SUMS
    result_types = ("f16", "f32", "i32")

    def finishes(self, steps: Sequence[Step]) -> bool:
        vectors = sum(step.operand is not None for step in steps)
        return vectors <= MOST_VECTORS and all(step.kind in (*KINDS, "convert") for step in steps)

    def cost(self, contraction: Contraction) -> Cost:
        """The NPU's time for a contraction as a share of the CPU's. An open size counts as its upper bound."""
        if not choose_tiles(_problem(contraction), self.chip):
            return Cost(math.inf, "The NPU's L1 or L2 is too small for even its least tiles.")
        size, name = min((poly.interval(size)[1], name) for size, name in zip(contraction.extents, "MNK"))
        reason = f"Its {name} is {size:.0f}, and below the NPU's minimum of {self.chip.minimum} transfers do not pay."
        return Cost(self.chip.minimum / max(size, 0.5), reason)


def _problem(contraction: Contraction) -> Problem:
    (m, n, k), width = contraction.extents, expr.byte_width(contraction.types[0])
    if not (slides := contraction.slides):
        return Problem(1, m, n, k, Window(), width)
    sizes, flat = contraction.sizes, [1] * (2 - len(slides))
    taps = flat + [poly.estimate(sizes[slide.tap]) for slide in slides]
    window = Window(taps, flat + [slide.stride for slide in slides], flat + [slide.dilation for slide in slides])
    height, across = [1, *(sizes[slide.position] for slide in slides)][-2:]
    return Problem(height, across, n, k // math.prod(taps), window, width)
