"""What the graph passes ask of a target."""

from typing import Protocol

from stepwell.ir.loops.poly import Size


class Preferences(Protocol):
    """One that also has `dots` gets all that the CPU's own schedules take, as `has_cpu_schedules` says."""

    def lanes(self, type: str) -> int:
        """How many neighbouring elements are computed at once: a loop should be this long to be laid innermost."""

    def panel(self, rows: Size, columns: Size, type: str, is_window: bool) -> int | None:
        """How many columns of a contraction's weights to store side by side, or None to leave them unpacked."""

    def longest_fused_row(self) -> int:
        """The most bytes in one row of a tensor for operations on that row to be fused."""


def has_cpu_schedules(preferences: Preferences) -> bool:
    """Whether kernels may hold attention, Winograd's transforms, products of bytes, and `stepwell.dot`.

    The preferences then list in `dots` the left operand's type for each dot product that the processor has.
    """
    return hasattr(preferences, "dots")
