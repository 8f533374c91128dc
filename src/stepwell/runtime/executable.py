"""What a target's runtime must provide, and how one is found."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol

from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact


@dataclass(frozen=True)
class Sizes:
    """What follows from given values of the symbols."""

    symbols: tuple[int, ...]
    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    arena_bytes: int
    scratch_bytes: int  # for each thread
    most_tiles: int


class Weights(Protocol):
    @property
    def nbytes(self) -> int: ...


class Executable(Protocol):
    """An entry point in the group `stepwell.runtimes`, called with an `Artifact`."""

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> Weights:
        """Do the weight-only work. Without `snapshot`, the result may refer to the given memory."""

    def sizes(self, symbols: tuple[int, ...]) -> Sizes: ...

    def run(self, sizes: Sizes, addresses: Sequence[int], weights: Any, threads: int, times: Any = None) -> None:
        """`addresses` are those of the inputs and then the outputs. Each launch adds its nanoseconds to `times`."""


def load_executable(artifact: Artifact) -> Executable:
    executable: Executable = entry_points(group="stepwell.runtimes")[artifact.device].load()(artifact)
    return executable
