"""Compile a small instance of every architecture in timm and transformers: `python -m conformance.zoo --help`."""

import argparse
import functools
import json
import multiprocessing
import re
import zlib
from collections import Counter
from concurrent.futures import as_completed
from contextlib import nullcontext
from pathlib import Path

from pebble import ProcessExpired, ProcessPool

from conformance import report
from conformance.fake_cuda import device
from conformance.fake_cuda import trial as cuda_trial
from conformance.outcomes import CRASH, FAULTS
from conformance.zoo import trial
from conformance.zoo.table import section
from stepwell.runtime.cores import available_cpus

CASE_SECONDS = 900
CASES_PER_PROCESS = 40  # since tracing keeps some of each model alive


def run(cases, processes, cuda_modes):
    """Yield each case with its result. One that crashes or hangs takes only its own process down."""
    prepare = cuda_trial.prepare_process if cuda_modes else trial.prepare_process
    run_case = functools.partial(cuda_trial.run, modes=cuda_modes) if cuda_modes else trial.run
    pool = ProcessPool(processes, CASES_PER_PROCESS, prepare, context=multiprocessing.get_context("spawn"))
    try:
        futures = {pool.schedule(run_case, case.split("/"), timeout=CASE_SECONDS): case for case in cases}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except (ProcessExpired, TimeoutError) as error:
                yield futures[future], dict.fromkeys(cuda_modes or ("fixed", "open"), (CRASH, repr(error)))
    finally:
        pool.stop()
        pool.join()


def main():
    parser = argparse.ArgumentParser(description="Compare small instances of many architectures with eager PyTorch.")
    parser.add_argument("--match", type=re.compile, default="", help="a pattern of names, such as transformers/bert$")
    parser.add_argument("--resume", action="store_true", help="leave out those that have an outcome already")
    parser.add_argument("--processes", type=int, default=available_cpus())
    parser.add_argument("--first", type=int, help="run only this many, which are a fair sample")
    parser.add_argument("--out", type=Path, help="a folder for the outcomes; by default build/zoo or build/zoo-cuda")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--page", type=Path, help="the page in which to rewrite the zoo's section")
    either.add_argument(
        "--cuda",
        nargs="*",
        choices=cuda_trial.MODES,
        help="trace on a fake GPU, with the benchmark models too, in these modes or in all",
    )
    given = parser.parse_args()
    cuda_modes = () if given.cuda is None else given.cuda or cuda_trial.MODES
    if cuda_modes and (reason := device.missing()):
        parser.error(f"--cuda needs {reason}")
    libraries, out = cuda_trial.LIBRARIES if cuda_modes else trial.LIBRARIES, given.out
    out = out or Path("build/zoo-cuda" if cuda_modes else "build/zoo")
    # In a shuffled order, so that a run which is cut short is a fair sample.
    every = [f"{library}/{name}" for library in libraries for name in cuda_trial.names(library)]
    paths = {case: out / f"{case}.json" for case in sorted(every, key=lambda case: zlib.crc32(case.encode()))}
    cases = [case for case in paths if given.match.search(case)][: given.first]
    cases, counts = [case for case in cases if not (given.resume and paths[case].exists())], Counter()
    with device.in_new_processes() if cuda_modes else nullcontext():
        for case, result in run(cases, given.processes, cuda_modes):
            paths[case].parent.mkdir(parents=True, exist_ok=True)
            paths[case].write_text(json.dumps(result))
            print(case, result, flush=True)
            counts.update((kind, result[kind][0]) for kind in result if kind != "ms")
    print(*(f"{kind}: {count} {outcome}" for (kind, outcome), count in sorted(counts.items())), sep="\n")
    if given.page:
        results = {case: json.loads(path.read_text()) if path.exists() else None for case, path in paths.items()}
        report.write(given.page, section(results))
    raise SystemExit(any(outcome in FAULTS for _, outcome in counts))


if __name__ == "__main__":
    main()
