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
from stepwell.runtime.executable import Sizes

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

    def reserve(self, size: int) -> int:
        if size > len(self._memory):
            self._memory = arrays.allocate(size)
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
        answers = (ctypes.c_int64 * (3 + sum(entry.input_ranks + entry.output_ranks)))()
        self._query((ctypes.c_int64 * len(symbols))(*symbols), answers)
        tiles, scratch, arena, *rest = answers
        dims = iter(rest)
        inputs, outputs = (
            tuple(tuple(itertools.islice(dims, rank)) for rank in ranks)
            for ranks in (entry.input_ranks, entry.output_ranks)
        )
        return Sizes(symbols, inputs, outputs, arena, scratch + -scratch % _PAGE, tiles)

    def run(self, sizes: Sizes, addresses: Sequence[int], weights: CpuWeights, threads: int, times: Any) -> None:
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _Workspace(abi.ARGUMENTS + len(sizes.symbols) + len(addresses))
        threads = threads if sizes.most_tiles > 1 else 1
        memory = workspace.reserve(sizes.arena_bytes + threads * sizes.scratch_bytes)
        helpers, frame = team.borrow(threads), workspace.frame
        frame[:] = (
            self._address,
            helpers.address if helpers else 0,
            ctypes.addressof(weights.table),
            memory,
            memory + sizes.arena_bytes,
            sizes.scratch_bytes,
            0 if times is None else times.ctypes.data,
            0,
            *sizes.symbols,
            *addresses,
        )
        try:
            self._run(frame)
            status = frame[abi.STATUS]
        finally:
            self._workspaces.append(workspace)
            if helpers:
                team.give_back(helpers)
        if status:
            raise self._entry.checks[status - 1].exception()


class CpuExecutable:
    def __init__(self, artifact: Artifact) -> None:
        linker.require(artifact.requirements)
        self._artifact = artifact
        names = ["main", *(["prepare"] if artifact.prepare else [])]
        imports = {name: linker.runtime_library()[name] for name in (abi.LAUNCH, abi.CHECK)}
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
                function.sizes(()), [block.ctypes.data for block in prepared], CpuWeights.of(weights), threads, None
            )
        return CpuWeights.of([*(copies if snapshot else kept), *prepared])

    def sizes(self, symbols: tuple[int, ...]) -> Sizes:
        return self._main.sizes(symbols)

    def run(self, sizes: Sizes, addresses: Sequence[int], weights: CpuWeights, threads: int, times: Any = None) -> None:
        self._main.run(sizes, addresses, weights, threads, times)
