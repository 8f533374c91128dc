"""Write `docs/operators.md` from the outcomes."""

import collections
import re
import textwrap
from importlib.metadata import version

from conformance.outcomes import EXACT, FAULTS, PASS, RANDOM, UNSUPPORTED

OURS, PEER = "Stepwell", "ONNX Runtime"
HEAD = """# Operators

`make conformance` writes this page. `ARGS="--suite onnx"` or `--suite opinfo` runs one suite, and `--match PATTERN` the
cases of some names. `make zoo` writes the section on architectures. Each case runs in a pool of processes, so
one that crashes or hangs is counted.
"""


def count(outcomes):
    return collections.Counter(outcome for outcome, _ in outcomes.values())


def write(path, section):
    """Put a suite's section in the page, and keep the others."""
    _, *old = re.split(r"\n(?=## )", path.read_text()) if path.exists() else [""]
    sections = {text.partition("\n")[0]: text for text in [*old, "\n".join(section) + "\n"]}
    path.write_text("\n".join([HEAD, *sections.values()]))


def paragraph(text):
    return ["", *textwrap.wrap(text, 120)]


def listed(title, names, remark=""):
    return ["", f"### {title}", *paragraph(remark + ", ".join(f"`{name}`" for name in sorted(names)))] if names else []


def _named(rows, wanted):
    return {name for outcomes in rows for name, (outcome, _) in outcomes.items() if outcome in wanted}


def opinfo_section(results, given):
    lines = [
        "## PyTorch",
        *paragraph(
            f"The OpInfo database of PyTorch {version('torch').partition('+')[0]} runs through `stepwell.compile`, "
            f"with up to {given.samples} of each operator's samples, and the results are compared with "
            "eager's. Operators that are random, or that `torch.export` cannot capture, are left out. An operator "
            "passes only if all those samples do. A refused one is an `UnsupportedError`, or under `torch.compile` "
            "runs in PyTorch. Tied values may be sorted in any order, and a bfloat16 result may match eager's in "
            "float32 instead, since some of its kernels round at every step. The list names the operators that are "
            "refused with any of the types."
        ),
        "",
        "| Type | Operators | Pass | Refused | Wrong, failed or crashed |",
        "|---|---:|---:|---:|---:|",
    ]
    for dtype, outcomes in results.items():
        counts = count(outcomes)
        passed, refused, faults = counts[PASS], counts[UNSUPPORTED], sum(counts[fault] for fault in FAULTS)
        total = passed + refused + faults
        lines.append(f"| {dtype} | {total} | {passed} ({passed / max(total, 1):.0%}) | {refused} | {faults} |")
    lines += listed("Refused", _named(results.values(), [UNSUPPORTED]))
    return lines + listed("Wrong, failed or crashed", _named(results.values(), FAULTS))


def onnx_section(results, given):
    ours, total = results[OURS], len(results[OURS])
    counts, peer = count(ours), count(results[PEER])[PASS]
    lines = [
        "## ONNX",
        *paragraph(
            f"All {total:,} node tests of onnx {version('onnx')} run through `stepwell.onnx_backend`, with the "
            "standard's own comparison and tolerances. A refused one is an `UnsupportedError`. ONNX Runtime gets the "
            "same models, on its CPU provider, and NumPy arrays; it does not load the newest opsets."
        ),
        "",
        "| | Pass | Refused | Match only in float64 | Random | Wrong, failed or crashed |",
        "|---|---:|---:|---:|---:|---:|",
        f"| Stepwell | {counts[PASS]:,} ({counts[PASS] / total:.1%}) | {counts[UNSUPPORTED]} | {counts[EXACT]} | "
        f"{counts[RANDOM]} | {sum(counts[fault] for fault in FAULTS)} |",
        f"| ONNX Runtime {version('onnxruntime')} | {peer:,} ({peer / total:.1%}) | | | | |",
    ]
    remark = (
        "These miss the stored values, which have rounding errors of their own, and are within the same tolerances of "
        "ONNX's reference in float64: "
    )
    lines += listed("Match only in float64", _named([ours], [EXACT]), remark)
    remark = "The stored values are draws of NumPy's generator, so only the shapes and types are compared: "
    lines += listed("Random", _named([ours], [RANDOM]), remark)
    reasons = collections.Counter(_reason(detail) for outcome, detail in ours.values() if outcome == UNSUPPORTED)
    lines += ["", "### Refused", "", "| Tests | Reason |", "|---:|---|"]
    lines += [f"| {n} | {reason} |" for reason, n in sorted(reasons.items(), key=lambda item: (-item[1], item[0]))]
    return lines + listed("Wrong, failed or crashed", _named([ours], FAULTS))


def _reason(message):
    """A refusal without the names of its node or its value."""
    return re.sub(r"( at node)? '[^']*'| \(\d+ nodes?\)", "", message)
