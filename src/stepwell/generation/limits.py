"""What a language model's step is compiled for, which its tracing and its running must agree on."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    context: int  # the positions in a cache
    chunk: int  # the most tokens in one step
    vocabulary: int
    windows: Sequence[int]  # of the layers that see only so many positions
    is_recurrent: bool  # whether the state cannot go back to an earlier position

    def lengths_at(self, position: int) -> list[int]:
        return past_lengths(position, self.windows)


def past_lengths(position: int, windows: Sequence[int]) -> list[int]:
    """The lengths of a step's inputs `past`: the position, and how many earlier positions lie inside each window."""
    return [position, *(min(position, window - 1) for window in windows)]


def holds_positions(name: str) -> bool:
    """Whether a tensor of a cache has a row for each position, and is no recurrent state."""
    return name.endswith((".keys", ".values"))
