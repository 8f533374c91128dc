"""What a target's runtime must provide, and how one is found."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, Protocol, TypeAlias

from stepwell.errors import RunError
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
    def blocks(self) -> Sequence[Bytes]:
        """What a saved program holds."""


class Simulation(Protocol):
    """What a device that is only simulated did. `str()` sums it up, and says that it is simulated."""

    @property
    def seconds(self) -> Mapping[int, float]:
        """Of each of its launches, by number."""

    @property
    def figures(self) -> Mapping[str, float]: ...

    def trace(self) -> Mapping[str, Any]:
        """A timeline in the Trace Event format, which Perfetto opens."""


class Executable(Protocol):
    """An entry point in the group `stepwell.runtimes`, called with an `Artifact`.

    A simulator also has `simulation()`, a context manager that gives the `Simulation` of the calls made in it.
    One that lets an output have the address of an input has its entry's `overwrites`.
    """

    def __init__(self, artifact: Artifact) -> None:
        """A `RunError` if this machine cannot run it."""

    @staticmethod
    def missing(requirements: Sequence[str]) -> list[str]:
        """Those of a target's requirements that this machine lacks."""

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> Weights:
        """Do the weight-only work. Without `snapshot`, the result may refer to the given memory."""

    def restore(self, blocks: Sequence[Bytes]) -> Weights:
        """From the `blocks` of weights that were prepared before. The result may refer to their memory."""

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        """Symbols that depend on data come last, and may be left out. What follows from them is then a guess."""

    def run(
        self, sizes: Sizes, addresses: list[int], allocate: Allocate, weights: Any, threads: int, times: Any = None
    ) -> Sizes:
        """Return the final sizes. An output whose shape was a wrong guess is replaced through `allocate`.

        `addresses` are the inputs' and then the outputs'. Each launch adds its nanoseconds to `times`.
        """


def load_executable(artifact: Artifact) -> Executable:
    return find_runtime(artifact.device)(artifact)


@functools.cache
def find_runtime(device: str) -> type[Executable]:
    for entry in entry_points(group="stepwell.runtimes", name=device):
        runtime: type[Executable] = entry.load()
        return runtime
    raise RunError(f"this program needs the runtime for {device!r}, which is not installed")
