"""Run PyTorch's OpInfo database and ONNX's node tests: `python -m conformance --help`."""

import argparse
import collections
import json
import multiprocessing
import re
from pathlib import Path

from pebble import ProcessExpired, ProcessPool

from conformance import report
from conformance.outcomes import CRASH, FAULTS
from stepwell.runtime.cores import available_cpus

CASE_SECONDS = 180
ANY = re.compile("")


def opinfo_jobs(given):
    """Each suite gives the calls to make, by their row in its table and their name. It imports only what it needs."""
    from conformance import opinfo

    return {
        (dtype, name): (opinfo.run_on_one_thread, (name, dtype, given.samples, given.opt_level, given.target))
        for dtype in given.dtypes
        for name in opinfo.database()
    }


def onnx_jobs(given):
    from conformance import onnx_nodes

    cases = onnx_nodes.cases()
    return {(report.OURS, case.name): (onnx_nodes.run, (case, given.opt_level, given.target)) for case in cases} | {
        (report.PEER, case.name): (onnx_nodes.run_on_onnx_runtime, (case,)) for case in cases
    }


SUITES = {"opinfo": (opinfo_jobs, report.opinfo_section), "onnx": (onnx_jobs, report.onnx_section)}


def outcome_of(future):
    try:
        return future.result()
    except (ProcessExpired, TimeoutError) as error:
        return CRASH, repr(error)


def run(jobs, results, processes):
    # A case that crashes or hangs takes only its own process down.
    pool = ProcessPool(processes, context=multiprocessing.get_context("spawn"))
    try:
        futures = {key: pool.schedule(*job, timeout=CASE_SECONDS) for key, job in jobs.items()}
        for (row, name), future in futures.items():
            outcome, detail = results[row][name] = outcome_of(future)
            if outcome in FAULTS and row != report.PEER:
                print(f"{outcome}: {name} ({row}): {detail}", flush=True)
    finally:  # an interrupted run does not wait for the rest
        pool.stop()
        pool.join()


def run_suite(suite, given):
    """Return whether Stepwell had a fault."""
    (make_jobs, section), path = SUITES[suite], given.out / f"{suite}.json"
    everything = make_jobs(given)
    names = {
        name for name in sorted({name for _, name in everything})[:: given.every] if (given.match or ANY).search(name)
    }
    jobs = {key: job for key, job in everything.items() if key[1] in names}
    results = collections.defaultdict(dict, json.loads(path.read_text()) if given.match and path.exists() else {})
    try:
        run(jobs, results, given.processes)
    finally:
        path.write_text(json.dumps(results))
    for row, outcomes in results.items():
        print(row, dict(report.count(outcomes)))
    if given.page and all(name in results[row] for row, name in everything):
        report.write(given.page, section(results, given))
    elif given.page:
        print(f"{given.page} stays as it is, since some cases of {suite} have never run")
    return any(results[row][name][0] in FAULTS for row, name in jobs if row != report.PEER)


def main():
    parser = argparse.ArgumentParser(description="Compare Stepwell with eager PyTorch, and with ONNX's node tests.")
    parser.add_argument("--suite", choices=SUITES, help="both by default")
    parser.add_argument("--match", type=re.compile, help="a pattern of the names to run; they update the last outcomes")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "bool", "bfloat16"], help="for OpInfo")
    parser.add_argument("--samples", type=int, default=6, help="the most for each OpInfo operator")
    parser.add_argument("--opt-level", type=int, default=2)
    parser.add_argument("--target", default="cpu", help="any other keeps its outcomes apart, and writes no page")
    parser.add_argument("--every", type=int, default=1, help="run only one name in so many")
    parser.add_argument("--processes", type=int, default=available_cpus())
    parser.add_argument("--out", type=Path, default=Path("build/conformance"), help="a folder for the outcomes")
    parser.add_argument("--page", type=Path, help="the page in which to rewrite each suite's section")
    given = parser.parse_args()
    if given.target != "cpu":
        given.out, given.page = given.out / given.target, None
    given.out.mkdir(parents=True, exist_ok=True)
    faults = [run_suite(suite, given) for suite in ([given.suite] if given.suite else SUITES)]
    raise SystemExit(any(faults))


if __name__ == "__main__":
    main()
