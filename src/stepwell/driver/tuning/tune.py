"""The option `tune`: find the schedules with which a model is fastest on this machine."""

import json
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from stepwell.driver import compilation
from stepwell.driver.cache import Cache
from stepwell.driver.compilation import Progress, Tuned
from stepwell.driver.overrides import read_overrides
from stepwell.driver.pipeline import stage_names
from stepwell.driver.tuning.search import Search
from stepwell.driver.workers.lowering import Settings
from stepwell.errors import InputError, RunError
from stepwell.frontends.model import Model
from stepwell.ir.loops.poly import TYPICAL_SIZE
from stepwell.lowering.schedules.neighbours import Neighbours
from stepwell.options import Options
from stepwell.runtime.artifact import Schedules
from stepwell.runtime.cores import default_threads
from stepwell.runtime.examples import flat_examples, random_inputs, within_ranges
from stepwell.runtime.executable import find_runtime
from stepwell.runtime.signature import Signature
from stepwell.runtime.workload import Call, Workload
from stepwell.targets import Abilities, find_target, fingerprint

# From a signature to some calls, each of which is a flat list of NumPy arrays.
Calls: TypeAlias = Callable[[Signature], Sequence[Sequence[Any]]]


def tuned_schedules(
    bytecode: bytes, settings: Settings, seconds: float, workload: Workload, progress: Progress
) -> Schedules:
    """Search for some seconds, and return the fields that were found or given. Ctrl-C ends the search."""
    neighbours, start = _neighbours_for(settings), time.monotonic()
    sizes = [call.symbols for call in workload.calls if call.symbols]
    machine = f"{fingerprint(settings.target)} {settings.opt_level} {settings.precision} {workload.threads} {sizes}"
    programs, seconds = Cache("tuned", f"{machine} {json.dumps(settings.schedules)}"), float(seconds)
    known: dict[str, Any] = (
        entry[0] if (entry := programs.get(bytecode)) else {"seconds": 0, "share": 1, "schedules": {}}
    )
    progress.tell(Tuned(0, seconds, 0, known["share"]))
    if not entry or (known["seconds"] < seconds and not known["is_exhausted"]):
        unwatched = replace(settings, dump_dir=None, verify_each=False, weights_file="")
        try:
            search = Search(bytecode, unwatched, workload, neighbours, Cache("tuning", machine))
        except RunError as error:
            raise InputError(f"option 'tune' needs example inputs on which the model runs: {error}") from None
        spent = seconds
        try:
            for _ in search.steps(start + seconds - time.monotonic()):
                progress.tell(Tuned(time.monotonic() - start, seconds, search.candidates, search.share))
        except KeyboardInterrupt:
            spent = time.monotonic() - start
            warnings.warn("Stepwell's tuning was interrupted, and keeps the best that it has found.", stacklevel=1)
        if schedules := search.finish():  # otherwise any earlier outcome stands
            known |= {"schedules": schedules, "share": search.share}
        known |= {"seconds": spent, "is_exhausted": search.is_exhausted}
        programs.put(bytecode, known, [])
        progress.tell(Tuned(time.monotonic() - start, seconds, search.candidates, known["share"]))
    found: Schedules = known["schedules"]
    return found | settings.schedules


def _neighbours_for(settings: Settings) -> Neighbours:
    """What gives the changes to try on the target's schedules, or an `InputError` if it cannot be tuned here."""
    target = find_target(settings.target)
    abilities = Abilities.of(target)
    if not abilities.neighbouring_schedules or abilities.accelerator or "tiles" not in stage_names(target):
        raise InputError(f"option 'tune': the target {settings.target} has no schedules that can be timed and changed")
    if lacking := ", ".join(find_runtime(target.device).missing(target.requirements)):
        raise InputError(f"option 'tune' times the program on this machine, which lacks {lacking}")
    if not settings.opt_level:
        raise InputError("option 'tune' has nothing to change in the plain loops of `opt_level=0`")
    return abilities.neighbouring_schedules


def schedules_for(model: Model, target: str, options: Options, calls: Calls, progress: Progress) -> Schedules:
    """The fields that override a model's default schedules: those of the options, and any that tuning finds."""
    if options.tune is None:
        return read_overrides(options.schedules)
    unwatched = replace(options, dump_dir=None, dump="stages", verify_each=False)
    _neighbours_for(settings := compilation.settings_for(model, target, unwatched))
    with warnings.catch_warnings(action="ignore"):  # the final compilation gives them
        parts = compilation.compile_model(model, settings, Progress(progress.changed))
    signature, own = parts.signature, list(parts.typed_state().values())
    own += [np.zeros((), np.uint64)] * signature.is_random  # one random key, so that all runs draw alike
    made = []
    for inputs in calls(signature):
        values = [*inputs, *own]
        for value, spec in zip(values, signature.operands):
            if value.dtype.name != spec.dtype:
                raise InputError(f"input {spec.name!r} must have dtype {spec.dtype}, not {value.dtype.name}")
        blocks = [np.ascontiguousarray(value).reshape(-1).view(np.uint8) for value in values]
        made.append(Call(signature.solve(tuple(value.shape for value in values)), blocks))
    results = [*signature.outputs, *(signature.operands[number] for number in signature.updated)]
    workload = Workload(made, [spec.dtype for spec in results], model.weights, options.threads or default_threads())
    return tuned_schedules(model.bytecode, settings, options.tune, workload, progress)


def example_calls(examples: Any, signature: Signature) -> list[list[Any]]:
    """One call, on a model's example inputs or on random ones."""
    if (values := flat_examples(signature, examples)) is not None:
        return [values]
    sizes = within_ranges(signature, {symbol.name: TYPICAL_SIZE if symbol.dim else 1 for symbol in signature.symbols})
    if sizes:
        listed = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        warnings.warn(f"With no example inputs, Stepwell tunes the model for {listed}.", stacklevel=1)
    return [random_inputs(signature, sizes)]
