"""Teams of threads, laid out as `threads.ll` expects. A call borrows one, so concurrent calls have one each."""

import ctypes
import functools
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from stepwell.runtime.arrays import allocate
from stepwell.runtime.cpu.abi import FUTEX_CALLS, GROUP_WORDS, HEADER_GROUPS
from stepwell.runtime.cpu.linker import architecture, runtime_library

_FORKED_WITHOUT_EXEC = 0x40


class Team:
    def __init__(self, threads: int, openmp: tuple[int, int] | None) -> None:
        self.key = (threads, openmp)
        self._words = allocate((HEADER_GROUPS + threads) * GROUP_WORDS * 8).view(np.int64).reshape(-1, GROUP_WORDS)
        self.address = self._words.ctypes.data
        self._words[0, :4] = threads, *(openmp or (0, 0)), FUTEX_CALLS[architecture()]
        seats = self._words[HEADER_GROUPS:]
        seats[:, 1], seats[:, 2] = self.address, range(threads)
        if not openmp:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))  # its threads never end
            for seat in seats[1:]:
                # If the system refuses a thread, the others take that seat's tiles.
                start, argument = ctypes.c_void_p(runtime_library()["stepwell_help"]), ctypes.c_void_p(seat.ctypes.data)
                ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_void_p()), None, start, argument)


_free: defaultdict[tuple[int, tuple[int, int] | None], list[Team]] = defaultdict(list)


def borrow(threads: int, may_use_openmp: bool) -> Team | None:
    """PyTorch's own threads if it is loaded, since two pools that spin would starve each other."""
    if sys.platform != "linux" or architecture() not in FUTEX_CALLS:
        return None
    openmp = _pytorch_openmp() if may_use_openmp and "torch._C" in sys.modules else None
    try:
        return _free[threads, openmp].pop()
    except IndexError:
        return Team(threads, openmp)


def give_back(team: Team) -> None:
    _free[team.key].append(team)


@functools.cache
def _pytorch_openmp() -> tuple[int, int] | None:
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`, unless libgomp would deadlock, as after a fork."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    if flags & _FORKED_WITHOUT_EXEC or not hasattr(library, "GOMP_parallel"):
        return None
    fork, number = (
        ctypes.cast(function, ctypes.c_void_p).value or 0
        for function in (library.GOMP_parallel, library.omp_get_thread_num)
    )
    return fork, number


def _forget_after_fork() -> None:
    _free.clear()
    _pytorch_openmp.cache_clear()


os.register_at_fork(after_in_child=_forget_after_fork)
