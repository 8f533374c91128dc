"""A program's weights on a GPU, and the way there of those from which `prepare` makes others."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence

from stepwell.runtime.arrays import Bytes
from stepwell.runtime.gpu.device import Block, Command, Copy, Queue
from stepwell.runtime.gpu.memory import GpuMemory
from stepwell.runtime.gpu.recorder import LoadedKernel, Recorder

_serial = itertools.count()


class GpuWeights:
    def __init__(self, memory: GpuMemory, held: Sequence[Block]) -> None:
        self._memory, self.held, self.serial = memory, held, next(_serial)
        self.table = (ctypes.c_int64 * len(held))(*(block.address for block in held))
        self.block_bytes = [block.size for block in held]

    @property
    def blocks(self) -> Sequence[Bytes]:
        return list(map(self._memory.read, self.held))


class SourceRecorder(Recorder):
    """Runs `prepare` with each source weight on the device only for the launches that read it.

    `held` has those that are there for good, by number. In `table`, each of the others has a negative address that
    stands for it, and which is replaced when a command is submitted.
    """

    def __init__(
        self, queue: Queue, launches: Sequence[LoadedKernel], sources: Sequence[Bytes], held: Mapping[int, Block]
    ) -> None:
        super().__init__(queue, launches, None)
        addresses = (held[number].address if number in held else ~number for number in range(len(sources)))
        self.table = (ctypes.c_int64 * len(sources))(*addresses)
        self._sources = sources
        self._uploaded: dict[int, Block] = {}  # by the addresses that stand for them

    def _submit(self, commands: Sequence[Command]) -> None:
        for command in commands:
            if isinstance(command, Copy):
                command = command._replace(source=self._present([command.source])[0])
            else:
                words, count = command.words, command.kernel.symbols
                command = command._replace(words=(*words[:count], *self._present(words[count:])))
            self._queue.submit([command])

    def _readable(self, address: int) -> int:
        return self._present([address])[0]

    def _present(self, addresses: Sequence[int]) -> list[int]:
        """Upload the sources among some addresses in place of the earlier ones, and return where each operand is."""
        missing = dict.fromkeys(address for address in addresses if address < 0 and address not in self._uploaded)
        if missing and (unused := [address for address in self._uploaded if address not in addresses]):
            self._queue.discard([self._uploaded.pop(address) for address in unused])
            self._queue.finish()  # only then is their memory sure to be free
        for address in missing:
            source = self._sources[~address]
            block = self._uploaded[address] = self._queue.allocate(len(source))
            self._queue.upload(block.address, source.ctypes.data, len(source))
        return [self._uploaded[address].address if address < 0 else address for address in addresses]
