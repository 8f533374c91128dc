"""Call a program's host functions."""

import ctypes
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.runtime import arrays
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact, Entry
from stepwell.runtime.cpu import abi, linker, team
from stepwell.runtime.executable import Allocate, Sizes

_PAGE = 4096  # between threads' scratch, so that no prefetcher strays from one into the next


@dataclass(frozen=True)
class CpuWeights:
    blocks: Sequence[Bytes]
    table: Any

    @staticmethod
    def of(blocks: Sequence[Bytes]) -> "CpuWeights":
        return CpuWeights(blocks, (ctypes.c_int64 * len(blocks))(*(block.ctypes.data for block in blocks)))

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.blocks))


class _Workspace:
    """What one call needs to itself."""

    def __init__(self, words: int) -> None:
        self.frame: Any = (ctypes.c_int64 * words)()
        self._memory = arrays.allocate(0)
        self._address = 0

    def reserve(self, size: int, kept: int) -> int:
        """The address of at least `size` bytes, of which the first `kept` are as they were."""
        if size > len(self._memory):
            old, self._memory = self._memory, arrays.allocate(size)
            self._memory[:kept] = old[:kept]
            self._address = self._memory.ctypes.data
        return self._address


class _HostFunction:
    def __init__(self, library: Any, name: str, entry: Entry) -> None:
        self._library, self._entry, self._address = library, entry, library[name]
        self._query = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library[f"{name}_query"])
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            linker.runtime_library()["stepwell_run"]
        )  # releases the GIL
        self._workspaces: list[_Workspace] = []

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
        return Sizes(symbols, inputs, outputs, arena, scratch + -scratch % _PAGE, tiles)

    def run(
        self, sizes: Sizes, inputs: Sequence[int], allocate: Allocate, weights: CpuWeights, threads: int, times: Any
    ) -> Sizes:
        outputs = [allocate(number, shape) for number, shape in enumerate(sizes.outputs)]
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _Workspace(abi.ARGUMENTS + len(sizes.symbols) + len(inputs) + len(outputs))
        frame, status, kept = workspace.frame, 0, 0
        try:
            while True:
                width = threads if sizes.most_tiles > 1 else 1
                memory = workspace.reserve(sizes.arena_bytes + width * sizes.scratch_bytes, kept)
                helpers = team.borrow(width)
                frame[:] = (
                    self._address,
                    helpers.address if helpers else 0,
                    ctypes.addressof(weights.table),
                    memory,
                    memory + sizes.arena_bytes,
                    sizes.scratch_bytes,
                    0 if times is None else times.ctypes.data,
                    status,
                    *sizes.symbols,
                    *inputs,
                    *outputs,
                )
                self._run(frame)
                if helpers:
                    team.give_back(helpers)
                if not (status := frame[abi.STATUS]):
                    return sizes
                if failed := self._entry.stops[status - 1]:
                    raise failed.exception()
                guess, sizes = sizes, self.sizes(tuple(frame[abi.ARGUMENTS : abi.ARGUMENTS + len(sizes.symbols)]))
                kept = min(guess.arena_bytes, sizes.arena_bytes)
                for number, (old, new) in enumerate(zip(guess.outputs, sizes.outputs)):
                    if old != new:
                        outputs[number] = allocate(number, new)
        finally:
            self._workspaces.append(workspace)


class CpuExecutable:
    def __init__(self, artifact: Artifact) -> None:
        linker.require(artifact.requirements)
        self._artifact = artifact
        names = ["main", *(["prepare"] if artifact.prepare else [])]
        imports = {name: linker.runtime_library()[name] for name in abi.FUNCTIONS}
        self._library = linker.link(artifact.code, [*names, *(f"{name}_query" for name in names)], imports)
        self._main = _HostFunction(self._library, "main", artifact.main)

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
            function = _HostFunction(self._library, "prepare", entry)
            function.run(
                function.sizes(()),
                [],
                lambda number, _: prepared[number].ctypes.data,
                CpuWeights.of(weights),
                threads,
                None,
            )
        return CpuWeights.of([*(copies if snapshot else kept), *prepared])

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        return self._main.sizes(symbols)

    def run(
        self,
        sizes: Sizes,
        inputs: Sequence[int],
        allocate: Allocate,
        weights: CpuWeights,
        threads: int,
        times: Any = None,
    ) -> Sizes:
        return self._main.run(sizes, inputs, allocate, weights, threads, times)
