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
from stepwell.runtime.cpu.frame import Frame
from stepwell.runtime.cpu.interrupts import INTERRUPTED, WATCH_WORDS, Watch, diverting_interrupts
from stepwell.runtime.executable import Allocate, LaunchTimes, Sizes

MOST_KNOWN_SIZES = 256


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
    """The frame, the arena and the scratch, which one call needs to itself."""

    def __init__(self, words: int, addresses: int) -> None:
        memory = (ctypes.c_int64 * (words - abi.COUNTS))()
        self.before = memoryview(memory).cast("B").cast("q")[: -abi.COUNTS]  # the words before the frame
        self.watch = Watch(self.before[-WATCH_WORDS:])
        self.frame: Any = (ctypes.c_int64 * words).from_buffer(memory, -8 * abi.COUNTS)
        self.words = memoryview(self.frame).cast("B").cast("q")  # quicker to index
        start = 8 * (words - addresses)
        self.set_addresses = functools.partial(struct.Struct(f"{addresses}q").pack_into, self.frame, start)
        self.sizes: Sizes | None = None
        self.width = 0
        self._memory = arrays.allocate(0)
        self._arena: int = self._memory.ctypes.data

    def fit(self, sizes: Sizes, width: int, kept: int) -> None:
        """Set the frame up for some sizes and threads. The first `kept` bytes of the arena stay as they were."""
        self.sizes = None
        if (needed := sizes.arena_bytes + width * sizes.scratch_bytes) > len(self._memory):
            memory = arrays.allocate(needed)
            memory[:kept] = self._memory[:kept]
            self._memory, self._arena = memory, memory.ctypes.data  # together, since Ctrl-C may come between lines
        words = self.words
        words[abi.ARENA], words[abi.SCRATCH] = self._arena, self._arena + sizes.arena_bytes
        words[abi.SCRATCH_STRIDE] = sizes.scratch_bytes
        for slot, symbol in enumerate(sizes.symbols, abi.ARGUMENTS):
            words[slot] = symbol
        self.sizes, self.width = sizes, width


class _QueriedSizes(Sizes):
    """Sizes whose shapes are read from a query's answers only if they are asked for.

    A step of a language model has new sizes each time, and over a hundred tensors whose shapes nothing needs.
    """

    _entry: Entry
    _answers: Any

    @classmethod
    def of(cls, entry: Entry, symbols: tuple[int, ...], answers: Any) -> Sizes:
        sizes, (tiles, scratch, arena) = object.__new__(cls), answers[:3]
        scratch += -scratch % abi.SCRATCH_ALIGNMENT
        vars(sizes).update(
            symbols=symbols, arena_bytes=arena, scratch_bytes=scratch, most_tiles=tiles, _entry=entry, _answers=answers
        )
        return sizes

    @functools.cached_property
    def inputs(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes(3, self._entry.input_ranks)

    @functools.cached_property
    def outputs(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes(3 + sum(self._entry.input_ranks), self._entry.output_ranks)

    def _shapes(self, first: int, ranks: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        dims = (max(size, 0) for size in self._answers[first:])  # a check in the call refuses a negative size
        return tuple(tuple(itertools.islice(dims, rank)) for rank in ranks)


class HostFunction:
    """The entry points of a linked host function."""

    def __init__(self, library: Any, name: str, entry: Entry) -> None:
        self._library, self._entry, self._address = library, entry, library[name]
        self._query = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library[f"{name}_query"])
        self._known_sizes: dict[tuple[int, ...], Sizes] = {}
        self._given = struct.Struct(f"{len(entry.symbols)}q")
        self._answers = ctypes.c_int64 * (3 + sum(entry.input_ranks + entry.output_ranks))

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        """The sizes that follow from the symbols' values.

        Recent answers are kept, since working one out takes longer than a small write in place.
        """
        if (sizes := self._known_sizes.get(symbols)) is None:
            if len(self._known_sizes) >= MOST_KNOWN_SIZES:
                self._known_sizes.clear()
            sizes = self._known_sizes[symbols] = self._query_sizes(symbols)
        return sizes

    def raise_if_failed(self, status: int) -> None:
        """Raise the error of the check that stopped a call, if it was a check. A status of 0 means that none did."""
        if status and (failed := self._entry.stops[status - 1]):
            raise failed.exception()

    def resume(
        self, guess: Sizes, status: int, frame: Any, reallocate: Callable[[int, Sizes], None]
    ) -> tuple[Sizes, int]:
        """Prepare to go on with a call that has stopped, or raise its error if a check stopped it.

        Otherwise a measurement has written symbols into the frame. `reallocate` gets the number of each output whose
        shape was guessed wrongly. Returns the new sizes, and how many bytes of the arena must be kept.
        """
        self.raise_if_failed(status)
        sizes = self.sizes(tuple(frame[abi.ARGUMENTS : abi.ARGUMENTS + len(guess.symbols)]))
        for number, (old, new) in enumerate(zip(guess.outputs, sizes.outputs)):
            if old != new:
                reallocate(number, sizes)
        return sizes, min(guess.arena_bytes, sizes.arena_bytes)

    def _query_sizes(self, symbols: tuple[int, ...]) -> Sizes:
        entry = self._entry
        symbols += entry.symbols[len(symbols) :]
        answers = self._answers()
        self._query(self._given.pack(*symbols), answers)
        return _QueriedSizes.of(entry, symbols, answers)


def link_host(
    artifact: Artifact, objects: Sequence[bytes], functions: Callable[[str], int | None], falls_back: bool = False
) -> Any:
    """Link a program's host functions, and return the address of each entry point by name.

    `functions` gives the address of each of the runtime's functions, or None for one that it lacks. With
    `falls_back`, the system's C compiler links what llvmlite cannot.
    """
    imports = {name: functions(name) for name in artifact.imports}
    if unknown := [name for name, address in imports.items() if address is None]:
        raise RunError(f"this program calls {', '.join(unknown)}, which this runtime lacks: upgrade Stepwell")
    names = ["main", *(["prepare"] if artifact.prepare else [])]
    exports = [*names, *(f"{name}_query" for name in names)]
    return linker.link(objects, exports, {name: address for name, address in imports.items() if address}, falls_back)


def _run_with_callbacks(run: Callable[[Any], None], frame: Any) -> None:
    """Run a host function that calls a device's runtime, which may be in Python, so that Ctrl-C is never lost."""
    errors = []

    def stop(error: BaseException) -> None:
        errors.append(error)
        Frame(ctypes.addressof(frame)).stop()

    with diverting_interrupts(stop):
        run(frame)
    if errors:
        raise errors[0]


def _reallocate(addresses: list[int], allocate: Allocate, number: int, sizes: Sizes) -> None:
    addresses[len(sizes.inputs) + number] = allocate(number, sizes.outputs[number])


class _HostFunction(HostFunction):
    def __init__(self, library: Any, name: str, entry: Entry, may_use_openmp: bool, imports: Sequence[str]) -> None:
        super().__init__(library, name, entry)
        self._may_use_openmp, self._may_loop = may_use_openmp, abi.TEST in imports
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(linker.runtime_library()["stepwell_run"])  # releases the GIL
        self._run = run if set(imports) <= set(abi.FUNCTIONS) else functools.partial(_run_with_callbacks, run)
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
        words[abi.TIMES] = 0
        if times is not None:
            words[abi.TIMES] = times.ctypes.data
            workspace.before[abi.COUNTS] = times.tiles.ctypes.data if isinstance(times, LaunchTimes) else 0
        words[abi.STATUS] = 0
        if self._may_loop:
            workspace.watch.start()
        crew = None
        try:
            while True:
                width = team.usable(threads) if sizes.most_tiles > 1 else 1
                if workspace.sizes is not sizes or workspace.width != width:
                    workspace.fit(sizes, width, kept)
                workspace.set_addresses(*addresses)
                if width > 1 and (crew := crew or team.borrow()):
                    words[abi.TEAM] = crew.team(width, self._may_use_openmp)
                else:
                    words[abi.TEAM] = 0
                workspace.sizes = None  # a measurement writes over the symbols
                self._run(workspace.frame)
                if (status := words[abi.STATUS]) <= 0:
                    if status == INTERRUPTED:
                        workspace.watch.raise_exception()
                    workspace.sizes = sizes
                    return sizes
                sizes, kept = self.resume(sizes, status, words, functools.partial(_reallocate, addresses, allocate))
        finally:
            if crew:
                team.give_back(crew)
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
        main = self._host_function("main", artifact.main)
        self.sizes, self.run = main.sizes, main.run

    def _host_function(self, name: str, entry: Entry) -> _HostFunction:
        return _HostFunction(self._library, name, entry, self.may_use_openmp, self._artifact.imports)

    def function(self, name: str) -> int | None:
        """The address of one of the runtime's functions. A subclass may add to them."""
        if name not in abi.FUNCTIONS:
            return None
        return int(linker.runtime_library()["stepwell_watching_test" if name == abi.TEST else name])

    def prepare(self, weights: Sequence[Bytes], snapshot: bool, threads: int) -> CpuWeights:
        entry = self._artifact.prepare
        kept = [weights[number] for number in self._artifact.main.kept]
        sizes = entry.output_bytes if entry else ()
        # The blocks lie in the order of their use, so that a kernel's prefetches run on into the next one's weights.
        blocks = arrays.allocate_together([*sizes, *(map(len, kept) if snapshot else ())])
        prepared, copies = blocks[: len(sizes)], blocks[len(sizes) :]
        for copy, original in zip(copies, kept):
            copy[:] = original
        if entry:
            function = self._host_function("prepare", entry)
            places = [block.ctypes.data for block in prepared]
            function.run(function.sizes(()), places, lambda number, _: places[number], CpuWeights.of(weights), threads)
        return CpuWeights.of([*(copies if snapshot else kept), *prepared])

    def restore(self, blocks: Sequence[Bytes]) -> CpuWeights:
        return CpuWeights.of(blocks)
