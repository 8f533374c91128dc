"""Write `docs/operators.md` from the outcomes."""

import collections
import textwrap

import torch

from conformance import opinfo

FAULTS = (opinfo.WRONG, opinfo.ERROR, opinfo.CRASH)


def page(results, samples):
    version = torch.__version__.partition("+")[0]
    lines = [
        "# Operators",
        "",
        *textwrap.wrap(
            f"`make conformance` writes this page. It runs the OpInfo database of PyTorch {version} through "
            f"`stepwell.compile`, with up to {samples} of each operator's samples, and compares the results with "
            "eager's. Operators that are random, or that `torch.export` cannot capture, are left out. An operator "
            "passes only if all those samples do. A refused one is an `UnsupportedError`, or under `torch.compile` "
            "runs in PyTorch. Tied values may be sorted in any order, and a bfloat16 result may match eager's in "
            "float32 instead, since some of its kernels round at every step. The list names the operators that are "
            "refused with any of the types.",
            120,
        ),
        "",
        "| Type | Operators | Pass | Refused | Wrong, failed or crashed |",
        "|---|---:|---:|---:|---:|",
    ]
    for dtype, outcomes in results.items():
        count = collections.Counter(outcome for outcome, _ in outcomes.values())
        passed, refused, faults = count[opinfo.PASS], count[opinfo.UNSUPPORTED], sum(count[fault] for fault in FAULTS)
        total = passed + refused + faults
        lines.append(f"| {dtype} | {total} | {passed} ({passed / max(total, 1):.0%}) | {refused} | {faults} |")
    for title, wanted in (("Refused", [opinfo.UNSUPPORTED]), ("Wrong, failed or crashed", FAULTS)):
        names = sorted({name for its in results.values() for name, (outcome, _) in its.items() if outcome in wanted})
        if names:
            lines += ["", f"## {title}", "", *textwrap.wrap(", ".join(f"`{name}`" for name in names), 120)]
    return "\n".join(lines) + "\n"
