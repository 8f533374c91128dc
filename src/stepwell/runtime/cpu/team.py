"""The threads that help a call. A call borrows a crew of them, so concurrent calls have one each."""

import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepwell.runtime.arrays import allocate
from stepwell.runtime.cores import allowed_cpu_count, unpinned
from stepwell.runtime.cpu.abi import FUTEX_CALLS, GROUP_WORDS, HEADER_GROUPS, SEAT_GROUPS
from stepwell.runtime.cpu.linker import architecture, immortal, runtime_library

_FORKED_WITHOUT_EXEC = 0x40
_MAILBOX_GROUPS = 2
_RECOUNT_SECONDS = 1.0


class _OpenMP(NamedTuple):
    """PyTorch's pool of threads."""

    fork: int  # the address of `GOMP_parallel`
    thread_number: int  # the address of `omp_get_thread_num`
    size: Callable[[], int]


def _groups(count: int) -> Any:
    """Allocate zeroed groups of words. They are never freed, since threads that never end read them."""
    return immortal(allocate(count * GROUP_WORDS * 8).view(np.int64).reshape(-1, GROUP_WORDS))


class _Team:
    """The memory through which some number of threads share out tiles, laid out as `threads.ll` expects."""

    def __init__(self, threads: int, fork: int = 0, thread_number: int = 0) -> None:
        words = _groups(HEADER_GROUPS + SEAT_GROUPS * threads)
        self.address: int = words.ctypes.data
        words[0, :4] = threads, fork, thread_number, FUTEX_CALLS[architecture()]
        seats = words[HEADER_GROUPS::SEAT_GROUPS]
        seats[:, 1], seats[:, 2] = self.address, range(threads)


class Crew:
    """Threads of our own, which sit in one team at a time. Those that a small team has no seat for sleep."""

    def __init__(self) -> None:
        self._teams: dict[tuple[int, bool], _Team] = {}  # by size, and by whether OpenMP's threads sit in it
        self._mailboxes: list[int] = []  # for each thread, the address at which it is told its seat
        self._seated: _Team | None = None

    def team(self, threads: int, may_use_openmp: bool) -> int:
        """Return the address of a team of that many threads, the caller's included.

        They are PyTorch's if it has just as many, since two pools that spin would starve each other. For any other
        count, libgomp would end and start threads whenever a call and one of PyTorch's operators alternate.
        """
        openmp = _pytorch_openmp() if may_use_openmp and "torch._C" in sys.modules else None
        if openmp and openmp.size() != threads:
            openmp = None
        if (team := self._teams.get(key := (threads, bool(openmp)))) is None:
            team = self._teams[key] = _Team(threads, openmp.fork, openmp.thread_number) if openmp else _Team(threads)
        if not openmp and team is not self._seated:
            self._seat(team, threads)
        return team.address

    def _seat(self, team: _Team, threads: int) -> None:
        """Move the threads to another team, and start those that it still lacks."""
        if self._seated:
            _function("stepwell_dismiss", 1)(self._seated.address)
        self._seated = None
        started = len(self._mailboxes)
        fresh = [_groups(_MAILBOX_GROUPS).ctypes.data for _ in range(started + 1, threads)]
        for number, mailbox in enumerate([*self._mailboxes, *fresh][: threads - 1], 1):
            _function("stepwell_seat", 3)(mailbox, team.address, number)
        if fresh:
            create, start = ctypes.CDLL(None).pthread_create, ctypes.c_void_p(runtime_library()["stepwell_serve"])
            with unpinned():
                for mailbox in fresh:
                    # If the system refuses a thread, the others take that seat's tiles.
                    self._mailboxes.append(mailbox)
                    create(ctypes.byref(ctypes.c_void_p()), None, start, ctypes.c_void_p(mailbox))
        self._seated = team


@functools.cache
def _function(name: str, words: int) -> Any:
    """Return a function of the runtime that takes some words and gives nothing."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * words)(runtime_library()[name])


def usable(threads: int) -> int:
    """How many of some threads can run at once. Any more would only take turns, and wait for each other."""
    global _cpus, _cpus_expire
    if threads > _cpus and (now := time.monotonic()) > _cpus_expire:
        _cpus, _cpus_expire = max(_cpus, allowed_cpu_count()), now + _RECOUNT_SECONDS
    return min(threads, _cpus)


_cpus, _cpus_expire = 1, 0.0  # the most processors that a caller could use, and when they may be counted again
_free: list[Crew] = []


def borrow() -> Crew | None:
    """Take a crew that no call is using, or return None on a system where calls run on one thread."""
    try:
        return _free.pop()
    except IndexError:
        return Crew() if sys.platform == "linux" and architecture() in FUTEX_CALLS else None


def give_back(crew: Crew) -> None:
    _free.append(crew)


@functools.cache
def _pytorch_openmp() -> _OpenMP | None:
    """Find PyTorch's pool, unless libgomp would deadlock, as after a fork."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    extension = sys.modules["torch._C"]
    library = ctypes.CDLL(extension.__file__)
    if flags & _FORKED_WITHOUT_EXEC or not hasattr(library, "GOMP_parallel"):
        return None
    fork, number = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (library.GOMP_parallel, library.omp_get_thread_num)
    )
    return _OpenMP(fork, number, extension.get_num_threads)


def _forget_after_fork() -> None:
    _free.clear()
    _pytorch_openmp.cache_clear()


os.register_at_fork(after_in_child=_forget_after_fork)
