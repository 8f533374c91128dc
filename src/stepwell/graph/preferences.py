"""What the graph passes ask of a target."""

from collections.abc import Sequence
from typing import Protocol

from stepwell.ir.analysis.dots import DotPlan, Operands, ProductShape
from stepwell.ir.loops.poly import Size


class Preferences(Protocol):
    """The layouts and fusions that suit a target. It may also declare `dots`, which `declared_dots` explains."""

    def lanes(self, type: str) -> int:
        """How many neighbouring elements are computed at once: a loop should be this long to be laid innermost."""

    def panel(self, rows: Size, columns: Size, type: str, is_window: bool) -> int | None:
        """How many columns of a contraction's weights to store side by side, or None to leave them unpacked."""

    def longest_fused_row(self) -> int:
        """The most bytes in one row of a tensor for operations on that row to be fused."""


def declared_dots(preferences: Preferences) -> Sequence[str] | None:
    """The field `dots`: the left operand's type for each dot product that the processor has, which may be none.

    It is None, or left out, for a target that does not use the CPU's schedules.
    """
    return getattr(preferences, "dots", None)


def declared_block_dots(preferences: Preferences) -> Sequence[Operands]:
    """The field `block_dots`: the dot products that multiply signed integers by the bytes of a weight, best first."""
    return getattr(preferences, "block_dots", ())


def declared_dot_plan(preferences: Preferences, types: Operands, shape: ProductShape) -> DotPlan:
    """What the method `dot_plan` says of a product of words. Without it, each of the `dots` is taken to pay."""
    plan: DotPlan = getattr(preferences, "dot_plan", lambda *_: DotPlan(types.depth, None))(types, shape)
    return plan


def declared_gpu_threads(preferences: Preferences) -> int:
    """The field `gpu_threads`: how many threads fill the device, for a target with the GPU schedules, and else 0."""
    return getattr(preferences, "gpu_threads", 0)


def has_cpu_schedules(preferences: Preferences) -> bool:
    """Whether kernels may hold Winograd's transforms, reductions of two levels, and products of bytes."""
    return declared_dots(preferences) is not None


def has_own_schedules(preferences: Preferences) -> bool:
    """Whether the schedules are Stepwell's, for a CPU or a GPU. Kernels may then hold attention and narrow weights."""
    return has_cpu_schedules(preferences) or bool(declared_gpu_threads(preferences))
