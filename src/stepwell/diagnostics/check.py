"""Compare the tuned program with the plain path, and find the first kernel that differs.

Each element must be close both by the largest value of its tensor and by the inputs that it depends on. The second is
measured: the plain path runs again with far coarser rounding (`workers/jitter.py`), and an element may differ by a few
times as much as that moves it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepwell.driver import compilation
from stepwell.driver.tolerances import TOLERANCES
from stepwell.driver.workers.expose import Exposed, ExposeJob
from stepwell.driver.workers.jitter import JitterJob
from stepwell.driver.workers.lowering import Settings
from stepwell.driver.workers.pool import run_jobs
from stepwell.driver.written import SCRIPT, written_names
from stepwell.errors import InputError, RunError
from stepwell.frontends.model import Model
from stepwell.runtime.caller import Caller
from stepwell.runtime.executable import load_executable
from stepwell.runtime.saved import Saved
from stepwell.runtime.signature import Signature
from stepwell.to_linalg.builder import dtypes

MARGIN = 4  # times the furthest that coarser rounding moved an element
MOST_TRIALS = 12  # one trial may by chance leave an element almost where it was
FLUSHED = 1e-30  # a difference this small may come from a flushed denormal


@dataclass(frozen=True)
class Difference:
    kernel: str
    source: str
    error: float
    cause: str  # "its schedule", "the graph passes" or "the script"


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    error: float  # the largest of any result
    first: Difference | None = None
    # Elements that are close by the largest value, but not by their own inputs. None if that could not be judged.
    strays: int | None = 0
    unchecked: Sequence[str] = ()  # the kernels that run as written on the plain path too


def check(model: Model, settings: Settings, tuned: Saved, inputs: Sequence[Any], threads: int) -> Verdict:
    """Run the tuned program and the plain path on the same inputs, a flat list of NumPy arrays, and compare them."""
    compilation.require_untuned(model, settings)
    plain = replace(settings, opt_level=0, dump_dir=None, schedules={}, without=SCRIPT)
    reference = compilation.compile_model(model, plain)
    unchecked = written_names(reference.artifact)
    inputs = [*inputs, *tuned.typed_state().values()]
    inputs += [np.zeros((), np.uint64)] * tuned.signature.is_random  # one random key, so that all runs draw alike

    def results(parts: Saved, outputs: Any = None) -> list[Any]:
        return _run(parts, outputs, inputs, threads)

    def rebuilt(bytecode: bytes, settings: Settings, outputs: Any = None) -> list[Any]:
        return results(replace(tuned, artifact=compilation.build(Model(bytecode), settings).artifact), outputs)

    def jittered(bytecode: bytes, outputs: Any = None) -> Iterator[list[Any]]:
        """The results of each trial. They end early if coarser rounding could hang the program, or makes it fail."""
        # A tolerance is also the share by which each term that an element sums may be off.
        shares = {type: TOLERANCES[name] for type, name in dtypes.NAMES.items() if name in TOLERANCES}
        with suppress(RunError, InputError):
            for trial in range(MOST_TRIALS):
                if (changed := run_jobs([JitterJob(bytecode, plain, shares, trial)])[0]) is None:
                    return
                yield rebuilt(changed, plain, outputs)

    pairs = list(zip(results(tuned), results(reference)))
    error, is_close = max((_error(*pair) for pair in pairs), default=0.0), all(_agree(*pair) for pair in pairs)
    counts = _count_strays(pairs, jittered(model.bytecode)) if is_close else []
    strays = None if counts is None else sum(counts)
    if is_close and not strays:
        return Verdict(True, error, None, strays, unchecked)

    settings = replace(settings, dump_dir=None)
    symbols = tuned.signature.solve([value.shape for value in inputs])
    fused, separate = run_jobs([ExposeJob(model.bytecode, each, symbols) for each in (settings, plain)])
    values = rebuilt(fused.bytecode, settings, fused.outputs)
    # The same kernels as plain loops show a fault in a schedule.
    pairs = list(zip(values, rebuilt(fused.bytecode, plain, fused.outputs)))
    counts = _count_strays(pairs, jittered(fused.bytecode, fused.outputs)) if strays else None
    for number, ((kernel, source), pair) in enumerate(zip(fused.makers, pairs)):
        if not _agree(*pair) or (counts and counts[number]):
            return Verdict(False, error, Difference(kernel, source, _error(*pair), "its schedule"), strays, unchecked)
    others = [*inputs, *rebuilt(separate.bytecode, plain, separate.outputs)]
    first = None if strays else next(_strangers(fused, values, others), None)
    if first and first.kernel in written_names(tuned.artifact) and not unchecked:
        first = replace(first, cause="the script")
    return Verdict(False, error, first, strays, unchecked)


def _count_strays(pairs: Sequence[tuple[Any, Any]], trials: Iterator[list[Any]]) -> list[int] | None:
    """For each value and the expected one, how many elements differ by more than rounding explains.

    Trials are run only while some do. The result is None if more were needed than there are.
    """
    excess = [_excess(*pair) for pair in pairs]
    for _ in range(MOST_TRIALS):
        if not any(np.any(left > 0) for left in excess):
            break
        if (moved := next(trials, None)) is None:
            return None
        for number, ((_, expected), other) in enumerate(zip(pairs, moved)):
            distance = _distance(other, expected) if other.shape == expected.shape else np.inf
            excess[number] = np.where(excess[number] > MARGIN * distance, excess[number], 0)
    return [int(np.count_nonzero(left > 0)) for left in excess]


def _distance(value: Any, expected: Any) -> Any:
    """How far each element is from the expected one: 0 between NaNs, and infinite between a NaN and a number."""
    with np.errstate(all="ignore"):
        distance = np.abs(value.astype(np.float64) - expected.astype(np.float64))
    return np.where(_differs(value, expected), np.nan_to_num(distance, nan=np.inf, posinf=np.inf), 0)


def _excess(value: Any, expected: Any) -> Any:
    """Each element's error, or 0 where that is small beside the element itself."""
    if value.shape != expected.shape or expected.dtype.name not in TOLERANCES:
        return 0
    distance, size = _distance(value, expected), np.nan_to_num(np.abs(expected.astype(np.float64)), posinf=0)
    return np.where(distance > TOLERANCES[expected.dtype.name] * size + FLUSHED, distance, 0)


def _differs(value: Any, expected: Any) -> Any:
    return (value != expected) & ((value == value) | (expected == expected))


def _strangers(fused: Exposed, values: Sequence[Any], plain: Sequence[Any]) -> Iterator[Difference]:
    """Yield the tuned kernels whose values match no tensor of the plain graph.

    Each tensor of the tuned graph should be one of the plain graph's in some order, unless it is padded.
    """
    ordered = [np.sort(_wide(other), axis=None).astype(other.dtype) for other in plain]
    for (kernel, source), value in zip(fused.makers, values):
        own = np.sort(_wide(value), axis=None).astype(value.dtype)
        candidates = [other for other in ordered if (other.dtype.itemsize, other.size) == (own.itemsize, own.size)]
        candidates = [other.view(own.dtype) for other in candidates]
        if candidates and not any(_agree(own, other) for other in candidates):
            yield Difference(kernel, source, min(_error(own, other) for other in candidates), "the graph passes")


def _run(parts: Saved, outputs: Any, inputs: Sequence[Any], threads: int) -> list[Any]:
    """Run a program, and return every output and the new value of whatever it updates."""
    own = parts.signature
    specs = own.operands
    flat = Signature.flat(specs, outputs or (*own.outputs, *(specs[number] for number in own.updated)), own.symbols)
    executable = load_executable(parts.artifact)
    weights = executable.prepare(parts.weights, snapshot=False, threads=threads)
    signature = replace(flat, computed=own.computed, assemble=lambda outputs, sizes: outputs)
    results = map(np.asarray, Caller(signature, executable, weights).call(inputs, threads))
    return [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in results]


def _wide(array: Any) -> Any:
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _error(value: Any, expected: Any) -> float:
    if value.shape != expected.shape:
        return np.inf
    differs = _differs(value, expected)
    if not differs.any():
        return 0.0
    value, expected = value.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(value - expected)[differs].max() / np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.inf if np.isnan(error) else max(float(error), np.finfo(float).tiny)


def _agree(value: Any, expected: Any) -> bool:
    return _error(value, expected) <= TOLERANCES.get(expected.dtype.name, 0)
