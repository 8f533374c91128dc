"""Call a program's host functions."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.errors import RunError
from stepwell.runtime import arrays
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact, Entry
from stepwell.runtime.cpu import abi, linker, team
from stepwell.runtime.executable import Allocate, Sizes


@dataclass(frozen=True)
class CpuWeights:
    blocks: Sequence[Bytes]
    table: Any
    address: int  # of the table

    @staticmethod
    def of(blocks: Sequence[Bytes]) -> "CpuWeights":
        table = (ctypes.c_int64 * len(blocks))(*(block.ctypes.data for block in blocks))
        return CpuWeights(blocks, table, ctypes.addressof(table))


class _Workspace:
    """What one call needs to itself."""

    def __init__(self, words: int, addresses: int) -> None:
        self.frame: Any = (ctypes.c_int64 * words)()
        self.words = memoryview(self.frame).cast("B").cast("q")  # quicker to index
        start = 8 * (words - addresses)
        self.set_addresses = functools.partial(struct.Struct(f"{addresses}q").pack_into, self.frame, start)
        self.sizes: Sizes | None = None
        self.width = 0
        self._memory = arrays.allocate(0)

    def fit(self, sizes: Sizes, width: int, kept: int) -> None:
        """Set the frame up for some sizes and threads. The first `kept` bytes of the arena stay as they were."""
        self.sizes = None
        if (needed := sizes.arena_bytes + width * sizes.scratch_bytes) > len(self._memory):
            old, self._memory = self._memory, arrays.allocate(needed)
            self._memory[:kept] = old[:kept]
        arena = self._memory.ctypes.data
        self.frame[abi.ARENA : abi.SCRATCH_STRIDE + 1] = arena, arena + sizes.arena_bytes, sizes.scratch_bytes
        self.frame[abi.ARGUMENTS : abi.ARGUMENTS + len(sizes.symbols)] = sizes.symbols
        self.sizes, self.width = sizes, width


class HostFunction:
    """The entry points of a linked host function."""

    def __init__(self, library: Any, name: str, entry: Entry) -> None:
        self._library, self._entry, self._address = library, entry, library[name]
        self._query = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library[f"{name}_query"])

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        entry = self._entry
        symbols += entry.symbols[len(symbols) :]
        answers = (ctypes.c_int64 * (3 + sum(entry.input_ranks + entry.output_ranks)))()
        self._query((ctypes.c_int64 * len(symbols))(*symbols), answers)
        tiles, scratch, arena, *rest = answers
        dims = (max(size, 0) for size in rest)  # a check in the call refuses a negative size
        inputs, outputs = (
            tuple(tuple(itertools.islice(dims, rank)) for rank in ranks)
            for ranks in (entry.input_ranks, entry.output_ranks)
        )
        return Sizes(symbols, inputs, outputs, arena, scratch + -scratch % abi.SCRATCH_ALIGNMENT, tiles)


def link_host(artifact: Artifact, objects: Sequence[bytes], functions: Callable[[str], int | None]) -> Any:
    """`functions` gives the address of each of the runtime's, or None for one that it lacks."""
    imports = {name: functions(name) for name in artifact.imports}
    if unknown := [name for name, address in imports.items() if address is None]:
        raise RunError(f"this program calls {', '.join(unknown)}, which this runtime lacks: upgrade Stepwell")
    names = ["main", *(["prepare"] if artifact.prepare else [])]
    exports = [*names, *(f"{name}_query" for name in names)]
    return linker.link(objects, exports, {name: address for name, address in imports.items() if address})


class _HostFunction(HostFunction):
    def __init__(self, library: Any, name: str, entry: Entry, may_use_openmp: bool) -> None:
        super().__init__(library, name, entry)
        self._may_use_openmp = may_use_openmp
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            linker.runtime_library()["stepwell_run"]
        )  # releases the GIL
        self._workspaces: list[_Workspace] = []

    def run(
        self,
        sizes: Sizes,
        addresses: list[int],
        allocate: Allocate,
        weights: CpuWeights,
        threads: int,
        times: Any = None,
    ) -> Sizes:
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _Workspace(abi.ARGUMENTS + len(sizes.symbols) + len(addresses), len(addresses))
            workspace.words[abi.ENTRY] = self._address
        words, kept = workspace.words, 0
        words[abi.WEIGHTS] = weights.address
        words[abi.TIMES] = 0 if times is None else times.ctypes.data
        words[abi.STATUS] = 0
        try:
            while True:
                width = threads if sizes.most_tiles > 1 else 1
                if workspace.sizes is not sizes or workspace.width != width:
                    workspace.fit(sizes, width, kept)
                workspace.set_addresses(*addresses)
                helpers = team.borrow(width, self._may_use_openmp) if width > 1 else None
                words[abi.TEAM] = helpers.address if helpers else 0
                self._run(workspace.frame)
                if helpers:
                    team.give_back(helpers)
                if (status := words[abi.STATUS]) <= 0:
                    return sizes
                workspace.sizes = None  # a measurement writes over the symbols
                if failed := self._entry.stops[status - 1]:
                    raise failed.exception()
                guess, sizes = sizes, self.sizes(tuple(words[abi.ARGUMENTS : abi.ARGUMENTS + len(sizes.symbols)]))
                kept = min(guess.arena_bytes, sizes.arena_bytes)
                for number, (old, new) in enumerate(zip(guess.outputs, sizes.outputs)):
                    if old != new:
                        addresses[len(sizes.inputs) + number] = allocate(number, new)
        finally:
            self._workspaces.append(workspace)


class CpuExecutable:
    run: Callable[..., Sizes]
    may_use_openmp = True

    @staticmethod
    def missing(requirements: Sequence[str]) -> list[str]:
        return linker.missing(requirements)

    def __init__(self, artifact: Artifact) -> None:
        if lacking := ", ".join(self.missing(artifact.requirements)):
            raise RunError(f"this program needs a processor with {lacking}; compile it for target 'cpu' to run it here")
        self._artifact, self.overwrites = artifact, artifact.main.overwrites
        self._library = link_host(artifact, artifact.code, self.function)
        main = _HostFunction(self._library, "main", artifact.main, self.may_use_openmp)
        self.sizes, self.run = main.sizes, main.run

    def function(self, name: str) -> int | None:
        """The address of one of the runtime's functions. A subclass may add to them."""
        return linker.runtime_library()[name] if name in abi.FUNCTIONS else None

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> CpuWeights:
        entry = self._artifact.prepare
        kept = [weights[number] for number in self._artifact.main.kept]
        sizes = entry.output_bytes if entry else ()
        # In the order of their use, so that a kernel's prefetches run on into the next kernel's weights.
        blocks = arrays.allocate_together([*sizes, *(map(len, kept) if snapshot else ())])
        prepared, copies = blocks[: len(sizes)], blocks[len(sizes) :]
        for copy, original in zip(copies, kept):
            copy[:] = original
        if entry:
            function = _HostFunction(self._library, "prepare", entry, self.may_use_openmp)
            places = [block.ctypes.data for block in prepared]
            function.run(function.sizes(()), places, lambda number, _: places[number], CpuWeights.of(weights), threads)
        return CpuWeights.of([*(copies if snapshot else kept), *prepared])

    def restore(self, blocks: Sequence[Bytes]) -> CpuWeights:
        return CpuWeights.of(blocks)
