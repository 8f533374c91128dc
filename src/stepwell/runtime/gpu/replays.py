"""Repeat the commands of an earlier call that had the same sizes and addresses, without its host function."""

from collections.abc import Hashable

from stepwell.runtime.gpu.device import Queue, Recording
from stepwell.runtime.gpu.recorder import Stretch, is_set

NOTED_CALLS = 64  # of one program, which have been seen once
KEPT_REPLAYS = 32


class Replay:
    """The commands of one call. The device records them, as a graph if it can, when they are first run again."""

    def __init__(self, queue: Queue, stretches: list[Stretch]) -> None:
        self._queue, self._stretches = queue, stretches
        self.recordings: list[Recording] = []

    def run(self) -> int:
        """Submit the commands again. Return the number of the check that failed, or 0."""
        self.recordings = self.recordings or [self._queue.record(stretch.commands) for stretch in self._stretches]
        for submit, (_, flag, check) in zip(self.recordings, self._stretches):
            submit()
            if check and not is_set(self._queue, flag):
                return check
        return 0


class Replays:
    """The replays of one host function on one queue, by a key of the call's sizes and addresses.

    Many calls never come again, as a generator's steps. So a first call leaves only its key, a second its commands,
    and the third is the first replay.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._noted: dict[Hashable, None] = {}  # both have the oldest first
        self._kept: dict[Hashable, Replay] = {}

    def find(self, key: Hashable) -> Replay | None:
        if replay := self._kept.pop(key, None):
            self._kept[key] = replay
        return replay

    def note(self, key: Hashable, stretches: list[Stretch]) -> None:
        """Remember a call that its host function has just made."""
        if key not in self._noted:
            self._noted[key] = None
            if len(self._noted) > NOTED_CALLS:
                del self._noted[next(iter(self._noted))]
            return
        del self._noted[key]
        self._kept[key] = Replay(self._queue, stretches)
        if len(self._kept) > KEPT_REPLAYS:
            self._queue.discard(self._kept.pop(next(iter(self._kept))).recordings)

    def clear(self) -> None:
        while self._kept:
            self._queue.discard(self._kept.popitem()[1].recordings)
