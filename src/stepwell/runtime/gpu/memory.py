"""Memory on a GPU that outlasts a call, as weights and a generator's caches do."""

from collections.abc import Sequence

import numpy as np

from stepwell.runtime.arrays import Bytes
from stepwell.runtime.gpu.device import Block, Device


class GpuMemory:
    """The `Memory` of a device. It copies on the runtime's own queue, and so after the calls that were made there."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def allocate(self, sizes: Sequence[int]) -> list[Block]:
        with self._device.entered():
            return list(map(self._device.allocate, sizes))

    def write(self, block: Block, data: Bytes) -> None:
        with self._device.entered():
            self._device.queue(None).upload(block.address, data.ctypes.data, data.nbytes)

    def read(self, block: Block) -> Bytes:
        data = np.empty(block.size, np.uint8)
        with self._device.entered():
            self._device.queue(None).download(data.ctypes.data, block.address, block.size)
        return data
