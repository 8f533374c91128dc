"""Warn of the large weights that `precision` did not narrow."""

import warnings
from collections.abc import Sequence

from stepwell.options import PRECISION_BITS
from stepwell.runtime.description import WideWeight

MOST_NAMED = 8


def warn_of_wide_weights(weights: Sequence[WideWeight], names: Sequence[str], precision: str) -> None:
    """`names` are those of the source's weights, as far as it has them."""
    wide = [weight for weight in weights if weight.bits > PRECISION_BITS.get(precision, weight.bits)]
    if not wide:
        return

    def described(weight: WideWeight) -> str:
        name = names[weight.source] if weight.source < len(names) else f"weight number {weight.source}"
        return f"{name} ({weight.shape}, in {weight.bits} bits)"

    listed = ", ".join(map(described, wide[:MOST_NAMED])) + f" and {len(wide) - MOST_NAMED} more" * (
        len(wide) > MOST_NAMED
    )
    warnings.warn(
        f"Stepwell's precision={precision!r} left large weights wide: {listed}. It narrows the weights of products, "
        "convolutions and embeddings in f32, f16 or bf16, at `opt_level` 1 or more.",
        stacklevel=1,
    )
