"""Measure the most f32 arithmetic that this machine can do: a loop of independent FMAs and nothing else."""

import ctypes
import functools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepwell.codegen import llvm
from stepwell.runtime.cores import unpinned
from stepwell.runtime.cpu.linker import link
from stepwell.targets.cpu.machine import find_machine

# Bursts about as long as a large kernel, of which the median counts, as it does for kernels.
ITERATIONS = 500_000


@functools.cache
def _loop(variant: str) -> tuple[Any, Any, int]:
    machine = find_machine(variant)
    lanes, chains = machine.core.lanes("f32"), range(machine.core.registers * 3 // 4)
    vector = f"<{lanes} x float>"
    text = "\n".join(
        [
            "define void @spin(i64 %count, ptr %data) {",
            f"entry:\n%x = load {vector}, ptr %data, align 4",
            *(f"%s{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
            "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
            *(f"%a{n} = phi {vector} [%s{n}, %entry], [%b{n}, %loop]" for n in chains),
            *(f"%b{n} = call {vector} @llvm.fma.v{lanes}f32({vector} %x, {vector} %x, {vector} %a{n})" for n in chains),
            "%next = add i64 %i, 1\n%more = icmp ult i64 %next, %count\nbr i1 %more, label %loop, label %done\ndone:",
            *(f"store volatile {vector} %b{n}, ptr %data, align 4" for n in chains),
            "ret void\n}",
        ]
    )
    library = link([llvm.object_code(llvm.optimize(text, machine.processor), machine.processor)], ["spin"], {})
    return library, ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(library["spin"]), 2 * lanes * len(chains)


def gflops(threads: int, bursts: int = 200, target: str = "cpu") -> float:
    _, spin, flops = _loop(target.partition(":")[2])

    def burst() -> float:
        start = time.perf_counter()
        spin(ITERATIONS, (ctypes.c_float * 16)(*[1e-3] * 16))
        return ITERATIONS * flops / (time.perf_counter() - start) / 1e9

    with unpinned(), ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda _: statistics.median(burst() for _ in range(bursts)), range(threads)))
