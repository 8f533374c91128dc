"""Take an imported module through the stages, in workers."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stepwell import pipeline
from stepwell.errors import InputError, UnsupportedError
from stepwell.export.module import STABLEHLO, Interface
from stepwell.frontends.model import Model
from stepwell.options import Options
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact
from stepwell.runtime.signature import Signature
from stepwell.targets import find_target
from stepwell.workers.job import CODE, DESCRIBED, PARTS, Job
from stepwell.workers.pool import MOST_WORKERS, run_jobs, warm_up


def _job(bytecode: bytes, target: str, options: Options, goal: str) -> Job:
    return Job(
        bytecode, target, options.opt_level, goal, Path(options.dump_dir).absolute() if options.dump_dir else None
    )


class Built(NamedTuple):
    artifact: Artifact
    signature: Signature  # empty unless the function names its inputs and outputs
    constants: list[Bytes]  # weights that were in the IR; they follow the others


def build(bytecode: bytes, target: str, options: Options) -> Built:
    warm_up(MOST_WORKERS)
    # A dump shows each stage whole, so then the module is not cut into parts.
    (whole,) = run_jobs([_job(bytecode, target, options, CODE if options.dump_dir else PARTS)])
    code = whole.pieces
    if not options.dump_dir:
        parts = [_job(part, target, options, CODE) for part in sorted(whole.pieces, key=len, reverse=True)]
        code = [outcome.pieces[0] for outcome in run_jobs(parts)]
    found = find_target(target)
    artifact = Artifact(
        found.device, found.requirements, tuple(code), whole.entries["main"], whole.entries.get("prepare")
    )
    return Built(artifact, whole.signature, whole.constants)


def check_stage(target: str, stage: str) -> None:
    names = [*pipeline.stage_names(find_target(target)), STABLEHLO]
    if stage not in names:
        raise InputError(f"unknown stage {stage!r}; the stages of {target} are {', '.join(names)}")


def stage_text(model: Model, target: str, options: Options, stage: str) -> str:
    if stage == STABLEHLO:
        return _export(model, target, options)
    return run_jobs([_job(model.bytecode, target, options, stage)])[0].text


def _export(model: Model, target: str, options: Options) -> str:
    """StableHLO has no state, so the new value of an input that is updated in place is one more result."""
    if model.state:
        raise UnsupportedError("cannot export a model that updates its own buffers as StableHLO; pass them as inputs")
    (linalg,) = run_jobs([_job(model.bytecode, target, options, DESCRIBED)])
    bytecode, interface = model.bytecode, Interface((), (), model.weights)
    if linalg.pieces:
        signature = model.signature(linalg.signature)
        updates = (replace(signature.inputs[n], name=f"updated_{signature.inputs[n].name}") for n in signature.updated)
        bytecode = linalg.pieces[0]
        interface = Interface(signature.inputs, (*signature.outputs, *updates), model.weights + linalg.constants)
    return run_jobs([replace(_job(bytecode, target, options, STABLEHLO), interface=interface)])[0].text
