"""What a target's runtime must provide, and how one is found."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from importlib.metadata import entry_points
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from stepwell.errors import RunError
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact


@dataclass(frozen=True)
class Sizes:
    """The shapes and the amounts of memory that follow from given values of the symbols."""

    symbols: tuple[int, ...]
    inputs: tuple[tuple[int, ...], ...]
    outputs: tuple[tuple[int, ...], ...]
    arena_bytes: int
    scratch_bytes: int  # for each thread
    most_tiles: int


class LaunchTimes(np.ndarray[Any, np.dtype[np.int64]]):
    """The nanoseconds of each launch, for a call to add to. The CPU's runtime also fills in each launch's `tiles`."""

    tiles: Any

    @classmethod
    def zeros(cls, count: int) -> Self:
        times = np.zeros(count, np.int64).view(cls)
        times.tiles = np.zeros(count, np.int64)
        return times


Allocate: TypeAlias = Callable[[int, tuple[int, ...]], int]  # from an output's number and shape to its address


class Weights(Protocol):
    """Prepared weights. If their `blocks` are costly to get, they may also declare `block_bytes`, the size of each."""

    @property
    def blocks(self) -> Sequence[Bytes]:
        """The bytes of the prepared weights, as a saved program holds them."""


def block_bytes(weights: Weights) -> Sequence[int]:
    """The size of each block of some weights, without fetching them from a device if they declare it."""
    declared: Sequence[int] | None = getattr(weights, "block_bytes", None)
    return [block.nbytes for block in weights.blocks] if declared is None else declared


class Memory(Protocol):
    """Memory that outlasts a call. A block of it has an `address`, and is freed when it is collected."""

    def allocate(self, sizes: Sequence[int]) -> Sequence[Any]:
        """A block for each number of bytes. They may hold anything."""

    def write(self, block: Any, data: Bytes) -> None: ...

    def read(self, block: Any) -> Bytes:
        """The bytes of a block, after all the calls so far. They need not be a copy."""


class Simulation(Protocol):
    """What a device that is only simulated did. `str()` sums it up, and says that it is simulated."""

    @property
    def seconds(self) -> Mapping[int, float]:
        """The simulated seconds of each of the device's launches, by the launch's number."""

    @property
    def figures(self) -> Mapping[str, float]: ...

    def trace(self) -> Mapping[str, Any]:
        """A timeline in the Trace Event format, which Perfetto opens."""


class Executable(Protocol):
    """A program's loaded code. Its class is an entry point in the group `stepwell.runtimes`.

    It may also declare any of the fields of `RuntimeAbilities`.
    """

    def __init__(self, artifact: Artifact) -> None:
        """Load a program's code, or raise a `RunError` if this machine cannot run it."""

    @staticmethod
    def missing(requirements: Sequence[str]) -> list[str]:
        """Those of a target's requirements that this machine lacks."""

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> Weights:
        """Do the weight-only work. Without `snapshot`, the result may refer to the given memory."""

    def restore(self, blocks: Sequence[Bytes]) -> Weights:
        """Rebuild prepared weights from their `blocks`. The result may refer to that memory."""

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        """The sizes that follow from the symbols' values.

        Symbols that depend on data come last, and may be left out. What follows from them is then a guess.
        """

    def run(
        self, sizes: Sizes, addresses: list[int], allocate: Allocate, weights: Any, threads: int, times: Any = None
    ) -> Sizes:
        """Run one call, and return its final sizes. An output whose shape was a wrong guess is replaced by `allocate`.

        `addresses` are the inputs' and then the outputs'. Each launch adds its nanoseconds to `times`.
        """


@dataclass(frozen=True)
class RuntimeAbilities:
    """The fields that an executable may declare, with the values that they have where it does not."""

    # For a simulated device: a context manager that gives the `Simulation` of the calls made inside it.
    simulation: Callable[[], AbstractContextManager[Simulation]] | None = None
    # The pairs of an output's number and an input's that may be given one address, as in `Entry.overwrites`.
    overwrites: Sequence[tuple[int, int]] = ()
    # A subclass of `Caller` to use in its place, for a device that takes a framework's tensors where they lie.
    caller: type[Any] | None = None
    # For a device with memory of its own: that memory, in which a generator keeps its caches. The two go together.
    device_memory: Memory | None = None
    # Gives the same code for calls whose marked inputs and outputs are blocks of `device_memory`.
    keeping: Callable[[Sequence[bool]], Executable] | None = None


def abilities_of(executable: Executable | type[Executable]) -> RuntimeAbilities:
    """What an executable declares. Its class is enough to tell whether it has a `simulation` or a `caller`."""
    declared: list[Any] = [getattr(executable, field.name, field.default) for field in fields(RuntimeAbilities)]
    return RuntimeAbilities(*declared)


def load_executable(artifact: Artifact) -> Executable:
    return find_runtime(artifact.device)(artifact)


@functools.cache
def find_runtime(device: str) -> type[Executable]:
    for entry in entry_points(group="stepwell.runtimes", name=device):
        runtime: type[Executable] = entry.load()
        return runtime
    raise RunError(f"this program needs the runtime for {device!r}, which is not installed")
