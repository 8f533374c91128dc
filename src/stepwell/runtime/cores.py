"""Which processors this process may use, and how many threads a call gets by default."""

import ctypes
import functools
import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# With one of these set, an OpenMP library pins each thread that uses it. libgomp pins the main thread as it loads.
PINNING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_ROOT = Path("/")


def default_threads() -> int:
    """Return `OMP_NUM_THREADS` if it is set, and else the physical cores that affinity and CPU quotas allow."""
    if text := os.environ.get("OMP_NUM_THREADS", "").strip():
        outermost = text.partition(",")[0].strip()  # the others are for nested regions
        if outermost.isdecimal() and int(outermost):
            return int(outermost)
        warnings.warn(f"Stepwell ignores OMP_NUM_THREADS={text!r}, which is not a positive integer.", stacklevel=1)
    return _within_quota(len({_core_of(_ROOT, cpu) for cpu in _allowed_cpus()}))


def available_cpus() -> int:
    """Return how many logical processors affinity and CPU quotas allow. Compiling gains from SMT siblings too."""
    return _within_quota(allowed_cpu_count())


def allowed_cpu_count() -> int:
    return len(_allowed_cpus())


@contextmanager
def unpinned() -> Iterator[None]:
    """Undo OpenMP's pinning of this thread for a while, since the threads and processes that it starts inherit it."""
    own, allowed = _affinity(), _allowed_cpus()
    if own == allowed:
        yield
        return
    with suppress(OSError):  # the cpuset has changed since OpenMP read it
        os.sched_setaffinity(0, allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _allowed_cpus() -> set[int]:
    """Return this thread's affinity, or all of OpenMP's places if it has pinned the thread to one of them."""
    own = _affinity()
    places = _openmp_places() if any(map(os.environ.get, PINNING_VARIABLES)) else []
    return own.union(*places) if own in places else own


def _openmp_places() -> list[set[int]]:
    """Ask each OpenMP library in the process for the sets of processors that it pins threads to."""
    places = []
    for path in set(re.findall(r" (/.*/lib[gi]?omp[^/\n]*)$", _read(Path("/proc/self/maps")), re.MULTILINE)):
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(library.omp_get_num_places()):
                cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
                library.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
    return places


@functools.cache
def _core_of(root: Path, cpu: int) -> str:
    """Return a name that a logical processor shares with its SMT siblings alone."""
    return _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _within_quota(count: int) -> int:
    """Lower a count of processors to the tightest CPU quota of this process's cgroups, rounded up."""
    for folder in _cgroup_folders():
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        if limit := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", _read(folder / "cpu.max") or version_1):
            count = min(count, math.ceil(int(limit[1]) / int(limit[2])))
    return count


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folder of each cgroup that can limit this process's CPU time: its own, and all that are above it."""
    groups = {}
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read(_ROOT / "proc/self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S+ (\S+)$", _read(_ROOT / "proc/self/mountinfo"), re.MULTILINE
    )
    for top, mount_point, kind, options in mounts:
        if kind in groups and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container's mount shows only the part of the hierarchy below `top`.
            top = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), top)
            own = groups[kind].relative_to(top) if groups[kind].is_relative_to(top) else Path()
            yield from (_ROOT / mount_point / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    """Return the text of one of the kernel's files, or nothing if this system lacks it."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
