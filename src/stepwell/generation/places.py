"""Where a generator's caches lie: on the device if its runtime has memory there, and else on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwell.runtime.arrays import Bytes, allocate_together
from stepwell.runtime.executable import Executable, Memory, abilities_of


class _HostBlock(NamedTuple):
    address: int
    data: Bytes


class _HostMemory:
    def allocate(self, sizes: Sequence[int]) -> list[_HostBlock]:
        return [_HostBlock(data.ctypes.data, data) for data in allocate_together(sizes)]

    def write(self, block: _HostBlock, data: Bytes) -> None:
        block.data[:] = data

    def read(self, block: _HostBlock) -> Bytes:
        return block.data


def places_of(executable: Executable) -> tuple[Memory, Callable[[Sequence[bool]], Executable]]:
    """The memory for caches, and a function that gives the code for calls whose marked operands lie in it."""
    abilities = abilities_of(executable)
    if abilities.device_memory and abilities.keeping:
        return abilities.device_memory, abilities.keeping
    return _HostMemory(), lambda resident: executable
