"""What the graph passes ask of a target."""

from typing import Protocol

from stepwell.ir.poly import Size


class Preferences(Protocol):
    """With `multiplies_bytes = True`, products of quantized tensors come as i8 by i8, summed in i32."""

    def lanes(self, type: str) -> int:
        """How many neighbouring elements are computed at once: a loop should be this long to be laid innermost."""

    def panel(self, rows: Size, columns: Size, type: str, is_window: bool) -> int | None:
        """How many columns of a contraction's weights to store side by side, or None to leave them unpacked."""

    def longest_fused_row(self) -> int:
        """The most bytes in one row of a tensor for operations on that row to be fused."""
