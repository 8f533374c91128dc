"""Locks that a forked child finds free, although the threads that held them do not exist there."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _AtFork:
    patience: float
    abandoned: Callable[[], None]


class _Forking(threading.local):
    held: tuple[Any, ...] = ()  # the locks that this thread has taken for its fork


_locks: weakref.WeakKeyDictionary[Any, _AtFork] = weakref.WeakKeyDictionary()
_forking = _Forking()


def fork_safe_lock(patience: float = 0, abandoned: Callable[[], None] = lambda: None, existing: Any = None) -> Any:
    """Return a reentrant lock that is free in a forked child. It is a new one, unless an `existing` one is given.

    A fork waits up to `patience` seconds for the lock, so that the child does not inherit work that is half done. If
    another thread still holds it then, the fork goes ahead and the child calls `abandoned`.
    """
    lock = existing or threading.RLock()
    _locks[lock] = _AtFork(patience, abandoned)
    return lock


def _living_locks() -> list[tuple[Any, _AtFork]]:
    """List the locks in a way that is safe while other threads make more."""
    return [(lock, _locks[lock]) for reference in _locks.keyrefs() if (lock := reference()) is not None]


def _take_before_fork() -> None:
    start = time.monotonic()
    for lock, at_fork in _living_locks():
        if lock.acquire(timeout=max(0, start + at_fork.patience - time.monotonic())):
            _forking.held += (lock,)


def _release_after_fork() -> None:
    held, _forking.held = _forking.held, ()
    for lock in held:
        lock.release()


def _free_in_child() -> None:
    _release_after_fork()
    abandoned = []
    for lock, at_fork in _living_locks():
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as the standard library resets its own
            abandoned.append(at_fork.abandoned)
    for report in abandoned:  # only now, since one may raise
        report()


os.register_at_fork(before=_take_before_fork, after_in_parent=_release_after_fork, after_in_child=_free_in_child)
