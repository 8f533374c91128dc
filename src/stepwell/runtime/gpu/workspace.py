"""The memory that the calls on one queue need besides their operands."""

import weakref
from typing import Any

from stepwell.errors import RunError
from stepwell.runtime.gpu.device import Block, Copy, Queue
from stepwell.runtime.gpu.replays import Replays

LEAST_GROWTH = 1 << 16  # bytes


class Workspace:
    """The arena and the copies of operands for one queue. Its calls run in turn, so all programs share these."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._blocks: dict[int | str, Block] = {}
        self._replays: weakref.WeakKeyDictionary[Any, Replays] = weakref.WeakKeyDictionary()

    def replays(self, function: Any) -> Replays:
        if (replays := self._replays.get(function)) is None:
            replays = self._replays[function] = Replays(self.queue)
        return replays

    def address(self, key: int | str, size: int, kept: int = 0) -> int:
        """The address of a block of at least `size` bytes. If it has to grow, its first `kept` bytes stay."""
        if key not in self._blocks:
            self._blocks[key] = self.queue.allocate(size)
        elif self._blocks[key].size < size:
            self._grow(key, size, kept)
        return self._blocks[key].address

    def _grow(self, key: int | str, size: int, kept: int) -> None:
        """Replace a block by one at least half as large again, so that sizes which creep up seldom allocate."""
        old = self._blocks.pop(key)
        for replays in list(self._replays.values()):
            replays.clear()  # they hold the old block's address
        if not kept:
            self.queue.discard([old])  # first, so that the new block can take its place
        try:
            new = self.queue.allocate(max(size, old.size + max(old.size // 2, LEAST_GROWTH)))
        except RunError:  # the device may still have just enough
            new = self.queue.allocate(size)
        if kept:
            self.queue.submit([Copy(new.address, old.address, kept)])
            self.queue.discard([old])
        self._blocks[key] = new


_shared: weakref.WeakValueDictionary[Queue, Workspace] = weakref.WeakValueDictionary()


def shared_workspace(queue: Queue) -> Workspace:
    """The workspace of a queue, which lasts as long as some program holds it."""
    return _shared.setdefault(queue, Workspace(queue))
