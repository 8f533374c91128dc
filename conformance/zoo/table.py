"""The zoo's section of `docs/operators.md`."""

import collections
import re
import statistics
from importlib.metadata import version

from conformance.outcomes import FAULTS, NOT_APPLICABLE, NOT_CAPTURED, PASS, UNSUPPORTED
from conformance.report import listed, paragraph
from conformance.zoo.trial import LIBRARIES, TOLERANCE

OPEN_LIMIT = 1.25  # the most that open sizes should cost, as a multiple of the time with fixed ones


def _row(library, sizes, results):
    counts = collections.Counter(result[sizes][0] for result in results)
    faults, exported = (
        sum(counts[fault] for fault in FAULTS),
        len(results) - counts[NOT_APPLICABLE] - counts[NOT_CAPTURED],
    )
    speeds = [result["ms"]["eager"] / result["ms"][sizes] for result in results if result[sizes][0] == PASS] or [0]
    cells = [library, sizes, len(results), counts[NOT_APPLICABLE], counts[NOT_CAPTURED]]
    cells += [f"{counts[PASS]} ({counts[PASS] / max(exported, 1):.0%})", counts[UNSUPPORTED], faults]
    return f"| {' | '.join(map(str, cells))} | {statistics.median(speeds):.1f}x (least {min(speeds):.1f}x) |"


def _reason(detail):
    """A refusal without its source lines and its advice."""
    return re.sub(r" at \S+:\d+|UnsupportedError: (Stepwell cannot compile )?|\. Express it.*", "", detail)


def _explained(title, details):
    rows = [f"| `{case}` | {detail} |" for case, detail in sorted(details.items())]
    return ["", f"### {title}", "", "| Architecture | Why |", "|---|---|", *rows] if rows else []


def section(every):
    """`every` has the result of each case, or None for one that has not run."""
    results = {case: result for case, result in every.items() if result}
    times = {case: result["ms"] for case, result in results.items() if "ms" in result}
    costs = {case: ms["open"] / ms["fixed"] for case, ms in times.items() if {"open", "fixed"} <= ms.keys()}
    share = "all" if len(results) == len(every) else f"{len(results)}, drawn at random, of the"
    lines = [
        "## Architectures",
        *paragraph(
            f"`make zoo` builds a small random instance of each family in timm {version('timm')} and of each "
            f"architecture in transformers {version('transformers')}. This table has {share} {len(every)}. Each is "
            f"compiled whole, and must be within {TOLERANCE:g} of eager's largest output. Norms, residual scales and "
            "other weights that start as constants get random values. With open sizes, the batch, the length and an "
            'image\'s sides are `Dim.AUTO`, and a second, larger input is tried too. "Not built" are those whose '
            "configuration or inputs the zoo cannot make up, and those with random results. A model of several "
            "modalities gets as many of them as it runs on. Speed is over eager's, as "
            "the median of the architectures, on one thread."
        ),
        "",
        "| Library | Sizes | Run | Not built | Not exported | Right | Refused | Wrong, failed or crashed | Speed |",
        "|---|---|---:|---:|---:|---:|---:|---:|---:|",
    ]
    for library in LIBRARIES:
        own = [result for case, result in results.items() if case.startswith(f"{library}/")]
        lines += [_row(library, sizes, own) for sizes in ("fixed", "open")]
    lines += paragraph(
        f"In the median, open sizes take {statistics.median(costs.values() or [0]):.2f}x the time of fixed ones. "
        f"For {sum(cost > OPEN_LIMIT for cost in costs.values())} of {len(costs)} it is over {OPEN_LIMIT}x."
    )
    outcomes = [(case, *result[sizes]) for case, result in results.items() for sizes in ("fixed", "open")]
    refused = {case: _reason(detail) for case, outcome, detail in outcomes if outcome == UNSUPPORTED}
    lines += _explained("Refused", refused)
    lines += listed("Slower than eager", [case for case, ms in times.items() if max(ms.values()) > ms["eager"]])
    faults = {case: detail for case, outcome, detail in outcomes if outcome in FAULTS}
    return lines + _explained("Wrong, failed or crashed", faults)
