"""Run PyTorch's OpInfo database: `python -m conformance --help`."""

import argparse
import collections
import json
import multiprocessing
from pathlib import Path

import torch
from pebble import ProcessExpired, ProcessPool

from conformance import opinfo, report
from stepwell.runtime.cores import available_cores

CASE_SECONDS = 180


def outcome_of(future):
    try:
        return future.result()
    except (ProcessExpired, TimeoutError) as error:
        return opinfo.CRASH, repr(error)


def main():
    parser = argparse.ArgumentParser(description="Compare every OpInfo operator with eager PyTorch.")
    parser.add_argument("--operators", nargs="+", default=None, help="all by default")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "bool", "bfloat16"])
    parser.add_argument("--samples", type=int, default=6, help="the most for each operator")
    parser.add_argument("--opt-level", type=int, default=2)
    parser.add_argument("--processes", type=int, default=available_cores())
    parser.add_argument("--out", type=Path, default=Path("build/conformance.json"))
    parser.add_argument("--page", type=Path, help="where to write the table")
    given = parser.parse_args()
    cases = [(name, dtype) for dtype in given.dtypes for name in given.operators or opinfo.database()]
    # Chosen operators update the last run's outcomes.
    earlier = json.loads(given.out.read_text()) if given.operators and given.out.exists() else {}
    results = collections.defaultdict(dict, earlier)
    given.out.parent.mkdir(parents=True, exist_ok=True)
    # A case that crashes or hangs takes only its own process down.
    with ProcessPool(
        given.processes, initializer=torch.set_num_threads, initargs=(1,), context=multiprocessing.get_context("spawn")
    ) as pool:
        futures = [
            pool.schedule(opinfo.run, (*case, given.samples, given.opt_level), timeout=CASE_SECONDS) for case in cases
        ]
        for (name, dtype), future in zip(cases, futures):
            outcome, detail = results[dtype][name] = outcome_of(future)
            if outcome in report.FAULTS:
                print(f"{outcome}: {name} {dtype}: {detail}", flush=True)
            given.out.write_text(json.dumps(results))
    counts = {dtype: collections.Counter(outcome for outcome, _ in its.values()) for dtype, its in results.items()}
    for dtype, its in counts.items():
        print(dtype, dict(its))
    if given.page:
        given.page.write_text(report.page(results, given.samples))
    raise SystemExit(any(its[outcome] for its in counts.values() for outcome in report.FAULTS))


if __name__ == "__main__":
    main()
