"""What a worker is asked to do: take a module to a later stage."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch_mlir import ir

from stepwell import pipeline
from stepwell.diagnostics.dumps import dump
from stepwell.errors import InputError
from stepwell.export.module import STABLEHLO, Interface, stablehlo_text
from stepwell.export.own import is_stablehlo_alone
from stepwell.frontends.mlir.load import load_module
from stepwell.frontends.mlir.source import Source
from stepwell.ir import build
from stepwell.ir.context import building, functions, to_bytecode, to_text
from stepwell.ir.function import CONSTANTS
from stepwell.ir.rewriting import hosts
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Entry
from stepwell.runtime.signature import Signature
from stepwell.targets import Target, find_target
from stepwell.workers.entries import constants_of, describe_entries, signature_of

CODE = "code"  # as a goal: what the runtime loads
PARTS = "parts"  # as a goal: the `kernels` stage, cut into modules that can be compiled side by side
DESCRIBED = "described"  # as a goal: the `linalg` stage with its signature and constants; nothing for StableHLO
KERNELS_IN_A_PART = 3  # each part has a fixed cost of about one small kernel


@dataclass(frozen=True)
class Job:
    bytecode: bytes  # or a packed `Source`
    target: str
    opt_level: int
    goal: str  # a stage, whose text is wanted, or one of those above
    dump_dir: Path | None = None
    interface: Interface | None = None  # with this, the goal is the module's text as StableHLO


@dataclass
class Outcome:
    text: str = ""
    pieces: list[bytes] = field(default_factory=list)  # code, or parts
    entries: dict[str, Entry] = field(default_factory=dict)
    signature: Signature = field(default_factory=Signature.flat)
    constants: list[Bytes] = field(default_factory=list)


def run(job: Job, announce: Callable[[str], None]) -> Outcome:
    """`announce` is told of each stage as it starts."""
    target, outcome = find_target(job.target), Outcome()
    names = pipeline.stage_names(target)
    with building():
        if source := Source.unpack(job.bytecode):
            announce(f"reading {source.name}")
        module = load_module(source) if source else ir.Module.parse(job.bytecode)
        module.operation.attributes["stepwell.target"] = build.attribute(job.target)
        stages = list(pipeline.remaining(module, target, job.opt_level))
        if job.goal in names[: names.index(stages[0].name)]:
            raise InputError(f"a dump of stage `{stages[0].name}` cannot go back to stage `{job.goal}`")
        if job.interface:
            announce(STABLEHLO)
            return Outcome(stablehlo_text(module, job.interface))
        if job.goal == DESCRIBED and is_stablehlo_alone(module):
            return outcome
        for stage in stages:
            if job.goal == DESCRIBED and names.index(stage.name) > names.index("linalg"):
                raise InputError(f"a dump of stage `{stage.name}` cannot be exported as StableHLO")
            announce(stage.name)
            stage.run(module)
            module.operation.attributes["stepwell.stage"] = build.attribute(stage.name)
            if job.dump_dir:
                dump(job.dump_dir, names.index(stage.name), f"{stage.name}.mlir", to_text(module))
            stage.check(module)
            if stage.name == job.goal:
                return Outcome(to_text(module))
            if stage.name == "linalg" and job.goal == DESCRIBED:
                return Outcome("", [to_bytecode(module)], {}, signature_of(module), constants_of(module))
            if stage.name == "kernels":
                outcome.entries, outcome.signature = describe_entries(module)
                outcome.constants = constants_of(module)
                if job.goal == PARTS:
                    outcome.pieces = _split(module)
                    return outcome
        return _generate(job, module, target, outcome, announce)


def _generate(
    job: Job, module: ir.Module, target: Target, outcome: Outcome, announce: Callable[[str], None]
) -> Outcome:
    for name in target.listings:
        if job.dump_dir or name == job.goal:
            announce(name)
            outcome.text = target.listing(module, name)
            if job.dump_dir:
                dump(job.dump_dir, pipeline.stage_names(target).index(name), f"{name}.txt", outcome.text)
        if name == job.goal:
            return outcome
    announce(CODE)
    return replace(outcome, text="", pieces=[target.emit(module)])


def _split(module: ir.Module) -> list[bytes]:
    host = hosts(module)
    others = [func for func in functions(module) if func not in host]
    parts = []
    for group in [
        host,
        *(others[start : start + KERNELS_IN_A_PART] for start in range(0, len(others), KERNELS_IN_A_PART)),
    ]:
        part = ir.Module.create()
        for name in set(module.operation.attributes) - {CONSTANTS}:
            part.operation.attributes[name] = module.operation.attributes[name]
        for func in group:
            part.body.append(func)
        parts.append(to_bytecode(part))
    return parts
