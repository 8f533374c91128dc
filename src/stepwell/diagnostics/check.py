"""Compare the tuned program with the plain path, and find the first kernel that differs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepwell import driver
from stepwell.frontends.model import Model
from stepwell.runtime.caller import Caller
from stepwell.runtime.executable import load_executable
from stepwell.runtime.saved import Saved
from stepwell.runtime.signature import Signature
from stepwell.workers.expose import Exposed, ExposeJob
from stepwell.workers.lowering import Settings
from stepwell.workers.pool import run_jobs

# As a share of the plain path's largest value. Integers must be equal.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclass(frozen=True)
class Difference:
    kernel: str
    source: str
    error: float
    cause: str  # "its schedule", or "the graph passes"


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    error: float  # the largest of any result
    first: Difference | None = None


def check(model: Model, settings: Settings, tuned: Saved, inputs: Sequence[Any], threads: int) -> Verdict:
    """`inputs` are NumPy arrays, flat."""
    driver.require_untuned(model, settings)
    plain = replace(settings, opt_level=0, dump_dir=None)
    inputs = [*inputs, *tuned.typed_state().values()]
    inputs += [np.zeros((), np.uint64)] * tuned.signature.is_random  # one random key, so that all runs draw alike

    def results(parts: Saved, outputs: Any = None) -> list[Any]:
        return _run(parts, outputs, inputs, threads)

    pairs = list(zip(results(tuned), results(driver.compile_model(model, plain))))
    error = max((_error(*pair) for pair in pairs), default=0.0)
    if all(_agree(*pair) for pair in pairs):
        return Verdict(True, error)

    def intermediates(exposed: Exposed, settings: Settings) -> list[Any]:
        built = driver.build(Model(exposed.bytecode), settings)
        return results(replace(tuned, artifact=built.artifact), exposed.outputs)

    fused, separate = run_jobs([ExposeJob(model.bytecode, its) for its in (replace(settings, dump_dir=None), plain)])
    values = intermediates(fused, replace(settings, dump_dir=None))
    # The same kernels as plain loops show a fault in a schedule.
    for (kernel, source), value, expected in zip(fused.makers, values, intermediates(fused, plain)):
        if not _agree(value, expected):
            return Verdict(False, error, Difference(kernel, source, _error(value, expected), "its schedule"))
    return Verdict(False, error, next(_strangers(fused, values, [*inputs, *intermediates(separate, plain)]), None))


def _strangers(fused: Exposed, values: Sequence[Any], plain: Sequence[Any]) -> Iterator[Difference]:
    """Every tensor of the tuned graph is one of the plain graph's, in some order, unless it is padded."""
    ordered = [np.sort(_wide(other), axis=None).astype(other.dtype) for other in plain]
    for (kernel, source), value in zip(fused.makers, values):
        own = np.sort(_wide(value), axis=None).astype(value.dtype)
        candidates = [other for other in ordered if (other.dtype.itemsize, other.size) == (own.itemsize, own.size)]
        candidates = [other.view(own.dtype) for other in candidates]
        if candidates and not any(_agree(own, other) for other in candidates):
            yield Difference(kernel, source, min(_error(own, other) for other in candidates), "the graph passes")


def _run(parts: Saved, outputs: Any, inputs: Sequence[Any], threads: int) -> list[Any]:
    """Every output, and the new value of whatever is updated."""
    own = parts.signature
    specs = own.operands
    flat = Signature.flat(specs, outputs or (*own.outputs, *(specs[number] for number in own.updated)), own.symbols)
    executable = load_executable(parts.artifact)
    weights = executable.prepare(parts.weights, snapshot=False, threads=threads)
    signature = replace(flat, computed=own.computed, assemble=lambda outputs, sizes: outputs)
    return list(map(np.asarray, Caller(signature, executable, weights).call(inputs, threads)))


def _wide(array: Any) -> Any:
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _error(value: Any, expected: Any) -> float:
    if value.shape != expected.shape:
        return np.inf
    differs = (value != expected) & ((value == value) | (expected == expected))
    if not differs.any():
        return 0.0
    value, expected = value.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(value - expected)[differs].max() / np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.inf if np.isnan(error) else max(float(error), np.finfo(float).tiny)


def _agree(value: Any, expected: Any) -> bool:
    return _error(value, expected) <= TOLERANCES.get(expected.dtype.name, 0)
