"""What a target's runtime must provide, and how one is found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol, TypeAlias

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


Allocate: TypeAlias = Callable[[int, tuple[int, ...]], int]  # from an output's number and shape to its address


class Weights(Protocol):
    @property
    def nbytes(self) -> int: ...


class Executable(Protocol):
    """An entry point in the group `stepwell.runtimes`, called with an `Artifact`."""

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> Weights:
        """Do the weight-only work. Without `snapshot`, the result may refer to the given memory."""

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        """Symbols that depend on data come last, and may be left out. What follows from them is then a guess."""

    def run(
        self, sizes: Sizes, inputs: Sequence[int], allocate: Allocate, weights: Any, threads: int, times: Any = None
    ) -> Sizes:
        """Return the final sizes. An output whose shape was a wrong guess is allocated again.

        `inputs` are addresses. Each launch adds its nanoseconds to `times`.
        """


def load_executable(artifact: Artifact) -> Executable:
    executable: Executable = entry_points(group="stepwell.runtimes")[artifact.device].load()(artifact)
    return executable
