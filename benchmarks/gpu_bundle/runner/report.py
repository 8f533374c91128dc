"""The one JSON file of a run, and the lines that sum it up."""

import collections
import json
import math
import os
import time

from benchmarks.gpu_bundle.runner.layout import OWN_SCHEDULE
from benchmarks.gpu_bundle.runner.workers import NOT_RUN

PARTS = ("checks", "timings", "inductor")  # the lists of records, in the order in which they are worked through
BAD = ("wrong", "failed", "crashed", "hung", "not compiled")
MOST_LISTED = 25  # of the failures, in the summary


def _strict(value):
    """The same data with strings for the numbers that JSON lacks."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _times(record):
    """Each rival's milliseconds and their ratio to Stepwell's, and in brackets the same for the device alone."""
    tables = [record[key] for key in ("seconds", "device_seconds") if key in record]
    base = OWN_SCHEDULE if OWN_SCHEDULE in tables[0] else next(iter(tables[0]))

    def cell(name):
        wall, *device = (f"{1e3 * t[name]['median']:.3f} {t[name]['median'] / t[base]['median']:.2f}x" for t in tables)
        return f"{name} {wall}" + "".join(f" ({text})" for text in device)

    candidates = sorted((name for name in record["programs"] if name != base), key=lambda n: tables[-1][n]["median"])
    cells = [cell(name) for name in tables[0] if name not in candidates[1:]]  # of the candidates, only the fastest
    rate = [f"{1e-12 * record['flops'] / tables[-1][base]['median']:.3g} TFLOP/s"] if record.get("flops") else []
    return "  ".join([*cells, *rate, *(f"{name} failed" for name in record.get("failed_peers", ()))])


def _detail(record):
    if "faults" in record:
        fault = record["faults"][0]
        return f"{fault['result']}, in call {fault['call']} of inputs {fault['inputs']}: {fault['wrong']}"
    if "error" in record:
        return record["error"].strip().partition("\n")[0][:300] + (f" [{record['step']}]" if "step" in record else "")
    if "seconds" in record:
        return _times(record)
    if "errors" in record:
        return f"error {max(verdict['error'] for verdict in record['errors'].values()):.1e}"
    return record.get("reason", "")


def line(record):
    name = " ".join(
        record[key] for key in ("case", "target", "program") if record.get(key, OWN_SCHEDULE) != OWN_SCHEDULE
    )
    return f"{record['status']:<7} {name:<44} {_detail(record)}"


class Report:
    """What is known so far. The file is replaced whole whenever that is more, so a kill leaves the last one intact."""

    def __init__(self, path, start, **fields):
        self._path, self._start = path, start
        self.data = {**fields, "is_complete": False, "probes": [], **{part: [] for part in PARTS}}

    def add(self, part, **fields):
        """Add the record of a job that is still to run, and return it."""
        self.data[part].append({**fields, "status": NOT_RUN, "reason": "the run ended before its turn"})
        return self.data[part][-1]

    def counts(self):
        return {part: dict(collections.Counter(record["status"] for record in self.data[part])) for part in PARTS}

    def save(self):
        data = {"counts": self.counts(), "took": round(time.monotonic() - self._start, 1), **self.data}
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(_strict(data), indent=1))
        os.replace(partial, self._path)

    def ended(self, record):
        print(f"{time.monotonic() - self._start:4.0f} s  {line(record)}", flush=True)
        self.save()

    def summary(self):
        """The timings, then what went wrong, then the counts: the end of the output is what a reader sees."""
        records = [record for part in PARTS for record in self.data[part]]
        timed, bad = ([r for r in records if r["status"] in kinds] for kinds in (["timed"], BAD))
        lines = ["Milliseconds, and (on the device alone). A ratio above 1 is in Stepwell's favour."] * bool(timed)
        lines += map(line, [*timed, *bad[:MOST_LISTED]])
        skipped = collections.Counter(record["reason"] for record in records if record["status"] == NOT_RUN)
        lines += [f"{count} not run: {reason}" for reason, count in skipped.items()]
        for part, counts in self.counts().items():
            lines.append(f"{part}: {', '.join(f'{count} {status}' for status, count in counts.items()) or 'none'}")
        return "\n".join(["", *lines, f"All of it is in {self._path}"])

    def is_success(self):
        """Whether nothing went wrong, and every program that this machine can run, of at least one, was checked."""
        checks = [record for record in self.data["checks"] if record["target"] not in self.data.get("obstacles", ())]
        failed = any(record["status"] in BAD for part in PARTS for record in self.data[part])
        return bool(checks) and not failed and all(record["status"] == "right" for record in checks)
