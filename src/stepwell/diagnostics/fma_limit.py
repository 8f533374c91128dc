"""Measure the most f32 arithmetic that this machine can do: a loop of independent FMAs and nothing else."""

import ctypes
import functools
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stepwell.codegen import llvm
from stepwell.runtime.cores import unpinned
from stepwell.runtime.cpu.linker import link
from stepwell.targets.cpu.machine import Machine, find_machine

ITERATIONS = 500_000  # in one burst, which then takes about as long as a large kernel


class NativeFunction:
    """The function `@run` of some LLVM IR, compiled for a machine. It takes 64-bit words, and releases the GIL."""

    def __init__(self, text: str, machine: Machine, arguments: int) -> None:
        code = llvm.object_code(llvm.optimize(text, machine.processor), machine.processor)
        self._library = link([code], ["run"], {})
        self._run: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(self._library["run"])

    def seconds(self, *arguments: int) -> float:
        """Call it, and return how long that took."""
        start = time.perf_counter()
        self._run(*arguments)
        return time.perf_counter() - start


def summed_over_threads(threads: int, measure: Callable[[], float]) -> float:
    """Measure a rate on several threads at once, and add up the results."""
    with unpinned(), ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(lambda _: measure(), range(threads)))


@functools.cache
def _loop(variant: str) -> tuple[NativeFunction, int]:
    """The loop for one of the CPU targets, and the floating-point operations in each of its iterations."""
    machine = find_machine(variant)
    lanes, chains = machine.core.lanes("f32"), range(machine.core.registers * 3 // 4)
    vector, fma = f"<{lanes} x float>", f"@llvm.fmuladd.v{lanes}f32"
    text = "\n".join(
        [
            "define void @run(i64 %count, ptr %data) {",
            f"entry:\n%x = load {vector}, ptr %data, align 4",
            *(f"%s{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
            "br label %loop\nloop:\n%i = phi i64 [0, %entry], [%next, %loop]",
            *(f"%a{n} = phi {vector} [%s{n}, %entry], [%b{n}, %loop]" for n in chains),
            *(f"%b{n} = call {vector} {fma}({vector} %x, {vector} %x, {vector} %a{n})" for n in chains),
            "%next = add i64 %i, 1\n%more = icmp ult i64 %next, %count\nbr i1 %more, label %loop, label %done\ndone:",
            *(f"store volatile {vector} %b{n}, ptr %data, align 4" for n in chains),
            "ret void\n}",
        ]
    )
    return NativeFunction(text, machine, 2), 2 * lanes * len(chains)


def gflops(
    threads: int,
    bursts: int = 200,
    target: str = "cpu",
    summary: Callable[[Iterable[float]], float] = statistics.median,
) -> float:
    """The rate of all threads together. By default the median burst counts, as the median call does for a kernel."""
    loop, flops = _loop(target.partition(":")[2])

    def burst() -> float:
        data = (ctypes.c_float * 16)(*[1e-3] * 16)
        return ITERATIONS * flops / loop.seconds(ITERATIONS, ctypes.addressof(data)) / 1e9

    return summed_over_threads(threads, lambda: summary(burst() for _ in range(bursts)))
