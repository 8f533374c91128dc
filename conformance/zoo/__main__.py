"""Compile a small instance of every architecture in timm and transformers: `python -m conformance.zoo --help`."""

import argparse
import json
import multiprocessing
import re
import zlib
from concurrent.futures import as_completed
from pathlib import Path

from pebble import ProcessExpired, ProcessPool

from conformance import report
from conformance.outcomes import CRASH, FAULTS
from conformance.zoo import trial
from conformance.zoo.table import section
from stepwell.runtime.cores import available_cpus

CASE_SECONDS = 900
CASES_PER_PROCESS = 40  # since tracing keeps some of each model alive


def run(cases, processes):
    """Yield each case with its result. One that crashes or hangs takes only its own process down."""
    pool = ProcessPool(
        processes, CASES_PER_PROCESS, trial.prepare_process, context=multiprocessing.get_context("spawn")
    )
    try:
        futures = {pool.schedule(trial.run, case.split("/"), timeout=CASE_SECONDS): case for case in cases}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except (ProcessExpired, TimeoutError) as error:
                yield futures[future], dict.fromkeys(("fixed", "open"), (CRASH, repr(error)))
    finally:
        pool.stop()
        pool.join()


def main():
    parser = argparse.ArgumentParser(description="Compare small instances of many architectures with eager PyTorch.")
    parser.add_argument("--match", type=re.compile, default="", help="a pattern of names, such as transformers/bert$")
    parser.add_argument("--resume", action="store_true", help="leave out those that have an outcome already")
    parser.add_argument("--processes", type=int, default=available_cpus())
    parser.add_argument("--out", type=Path, default=Path("build/zoo"), help="a folder for the outcomes")
    parser.add_argument("--page", type=Path, help="the page in which to rewrite the zoo's section")
    given = parser.parse_args()
    # In a shuffled order, so that a run which is cut short is a fair sample.
    every = [f"{library}/{name}" for library in trial.LIBRARIES for name in trial.library(library).names()]
    paths = {case: given.out / f"{case}.json" for case in sorted(every, key=lambda case: zlib.crc32(case.encode()))}
    cases = [case for case in paths if given.match.search(case) and not (given.resume and paths[case].exists())]
    has_fault = False
    for case, result in run(cases, given.processes):
        paths[case].parent.mkdir(parents=True, exist_ok=True)
        paths[case].write_text(json.dumps(result))
        print(case, result, flush=True)
        has_fault |= result["fixed"][0] in FAULTS or result["open"][0] in FAULTS
    if given.page:
        results = {case: json.loads(path.read_text()) if path.exists() else None for case, path in paths.items()}
        report.write(given.page, section(results))
    raise SystemExit(has_fault)


if __name__ == "__main__":
    main()
