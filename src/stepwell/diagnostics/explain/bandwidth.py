"""Find this machine's caches, and measure how fast bytes can move at each level."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

from stepwell.diagnostics.fma_limit import NativeFunction, summed_over_threads
from stepwell.runtime import arrays
from stepwell.targets.cpu.machine import find_machine

_CPUS = Path("/sys/devices/system/cpu")
_USUAL_L3_BYTES = 32 << 20  # for a system that does not say
_MAX_SWEEP_BYTES = 1 << 30  # of all threads together
_BURST_BYTES = 16 << 20  # a burst is long enough to time, and short enough that some are not interrupted
_BURSTS = 8
_UNROLL = 8
_PAGE_BYTES = 4096


@dataclass(frozen=True)
class Level:
    """A cache or main memory, as all the threads together see it."""

    name: str
    capacity: float  # in bytes
    sweep_bytes: int  # a size that fits this level and is far too large for the one before


def memory_levels(threads: int, cpus: Path = _CPUS) -> list[Level]:
    """The caches from the fastest to the slowest, and then main memory."""
    caches: dict[int, dict[str, int]] = {}  # by level, and then by the processors that share one
    for file in cpus.glob("cpu[0-9]*/cache/index*/shared_cpu_list"):
        if not file.with_name("size").exists():
            continue
        level, kind, size = (file.with_name(name).read_text().strip() for name in ("level", "type", "size"))
        if kind != "Instruction" and size.endswith("K") and int(size[:-1]):
            caches.setdefault(int(level), {})[file.read_text()] = int(size[:-1]) << 10
    core = find_machine("").core
    capacities = {level: sum(sorted(sizes.values())[-threads:]) for level, sizes in sorted(caches.items())}
    capacities = capacities or {1: core.l1_bytes * threads, 2: core.l2_bytes * threads, 3: _USUAL_L3_BYTES}
    levels: list[Level] = []
    faster = 0
    for number, capacity in capacities.items():
        # Other programs take their part of a shared cache, so a sweep uses no more of it than it must.
        levels.append(Level(f"L{number}", capacity, min(capacity // 2, 4 * faster or capacity)))
        faster += capacity
    return [*levels, Level("main memory", math.inf, min(4 * faster, _MAX_SWEEP_BYTES))]


def bytes_per_second(level: Level, threads: int) -> float:
    """The best rate of a loop that only reads and of one that copies, over bytes that stay in one level."""
    half = max(1, level.sweep_bytes // threads // (2 * _PAGE_BYTES)) * _PAGE_BYTES
    repeats, read, copy = max(1, _BURST_BYTES // (2 * half)), _sweep(copies=False), _sweep(copies=True)

    def best_rate() -> float:
        # The second half is shifted, since a load waits for a store at the same place in another page.
        memory = arrays.allocate(2 * half + _PAGE_BYTES // 2)
        memory[:] = 1
        first, second = memory.ctypes.data, memory.ctypes.data + half + _PAGE_BYTES // 2
        times = (sweep.seconds(first, second, half, repeats) for sweep in (read, copy) for _ in range(_BURSTS))
        return 2 * half * repeats / min(times)

    return summed_over_threads(threads, best_rate)


@functools.cache
def _sweep(copies: bool) -> NativeFunction:
    """A loop over two buffers, which reads the first and either reads or writes the second."""
    machine = find_machine("")
    width = machine.core.vector_bytes
    vector, steps = f"<{width // 4} x i32>", []
    for n in range(_UNROLL):
        steps += [
            f"%at{n} = add i64 %offset, {n * width}",
            f"%from{n} = getelementptr i8, ptr %first, i64 %at{n}",
            f"%to{n} = getelementptr i8, ptr %second, i64 %at{n}",
            f"%x{n} = load volatile {vector}, ptr %from{n}, align 4",
            f"store volatile {vector} %x{n}, ptr %to{n}, align 4"
            if copies
            else f"%y{n} = load volatile {vector}, ptr %to{n}, align 4",
        ]
    lines = [
        "define void @run(ptr %first, ptr %second, i64 %bytes, i64 %repeats) {\nentry:\nbr label %sweep",
        "sweep:\n%done = phi i64 [0, %entry], [%count, %end]\nbr label %step",
        "step:\n%offset = phi i64 [0, %sweep], [%next, %step]",
        *steps,
        f"%next = add i64 %offset, {_UNROLL * width}",
        "%more = icmp ult i64 %next, %bytes\nbr i1 %more, label %step, label %end",
        "end:\n%count = add i64 %done, 1",
        "%again = icmp ult i64 %count, %repeats\nbr i1 %again, label %sweep, label %exit",
        "exit:\nret void\n}",
    ]
    return NativeFunction("\n".join(lines), machine, 4)
