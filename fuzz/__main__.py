"""Run the sweep in a pool of processes, lap after lap with new seeds, for as long as it is told."""

import argparse
import itertools
import multiprocessing
import os
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, wait

# The processes share the cores, and PyTorch's idle threads would spin on them. It reads this as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
import loky
from pebble import ProcessPool

from fuzz import batches
from fuzz.families import FAMILIES
from fuzz.gpu_variants import GPU_VARIANTS
from fuzz.variants import VARIANTS
from stepwell.codegen.llvm import configure_process

BATCH_SECONDS = 600
BATCHES_IN_A_PROCESS = 100  # MLIR frees no type or attribute, so a process grows
GROUPS = {"cpu": VARIANTS, "gpu": GPU_VARIANTS}


def sweep(planned, processes, deadline):
    """Print each fault as it is found. A batch that fails, crashes or hangs is run again case by case."""
    total, running, again = batches.Findings(), {}, deque()
    context = multiprocessing.get_context("spawn")
    pool = ProcessPool(processes, BATCHES_IN_A_PROCESS, configure_process, context=context)
    try:
        while True:
            while len(running) < processes:
                batch = again.popleft() if again else next(planned, None) if time.monotonic() < deadline else None
                if batch is None:
                    break
                running[pool.schedule(batches.run, (batch,), timeout=BATCH_SECONDS)] = batch
            if not running:
                return total
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                batch, error = running.pop(future), future.exception()
                if error and len(batch.sizes) > 1 and not batch.is_open:
                    again += batch.singles()
                findings = batches.Findings([f"{batch}: {error!r:.300}"]) if error else future.result()
                for fault in findings.faults:
                    print(fault, flush=True)
                total.add(findings)
    finally:
        pool.stop()
        pool.join()


def runnable(names):
    """The variants that some names or groups stand for, without those whose device this machine lacks."""
    variants = [variant for name in names for variant in GROUPS.get(name, [name])]
    lacking = [name for name in variants if name in GPU_VARIANTS and GPU_VARIANTS[name].missing()]
    if lacking:
        print("Left out, since no device here runs them:", ", ".join(lacking), flush=True)
    if not (left := [name for name in dict.fromkeys(variants) if name not in lacking]):
        raise SystemExit("This machine runs none of these variants.")
    return left


def main():
    parser = argparse.ArgumentParser(description="Sweep every kernel family through its sizes, on CPUs and GPUs.")
    parser.add_argument("--minutes", type=float, help="run new laps for this long; by default, one whole lap")
    parser.add_argument("--seed", type=int, default=0, help="of the first lap")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES), metavar="FAMILY")
    names = [*GROUPS, *VARIANTS, *GPU_VARIANTS]
    parser.add_argument(
        "--variants", nargs="+", choices=names, default=list(GROUPS), metavar="VARIANT", help=", ".join(names)
    )
    parser.add_argument("--only", type=batches.Batch.parse, help="one batch, as a fault names it, in this process")
    parser.add_argument("--processes", type=int, default=loky.cpu_count())
    given, start = parser.parse_args(), time.monotonic()
    if given.only:
        total = batches.run(given.only)
        print(*total.faults, sep="\n")
    else:
        seeds = [given.seed] if given.minutes is None else itertools.count(given.seed)
        variants = runnable(given.variants)
        planned = (batch for seed in seeds for batch in batches.lap(seed, variants, given.families))
        deadline = float("inf") if given.minutes is None else start + 60 * given.minutes
        total = sweep(planned, given.processes, deadline)
    print("Reached:", ", ".join(f"{name} {count}" for name, count in sorted(total.reached.items())))
    for reason in sorted(total.left_out):
        print("Left out", reason)
    print(f"{total.refused} open sizes were ruled out by PyTorch's tracing")
    print(f"{total.cases} cases in {(time.monotonic() - start) / 60:.1f} minutes, with {len(total.faults)} faults")
    raise SystemExit(bool(total.faults))


if __name__ == "__main__":
    main()
