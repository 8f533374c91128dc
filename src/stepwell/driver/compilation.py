"""Take an imported module through the stages, in workers, unless the cache has the result."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from stepwell.driver import pipeline
from stepwell.driver.cache import Cache
from stepwell.driver.dumps import check_dump_folder, make_folder
from stepwell.driver.overrides import read_overrides
from stepwell.driver.wide_weights import warn_of_wide_weights
from stepwell.driver.workers.job import DESCRIBED, PART, PROGRAM, UNTUNED, Job, Outcome
from stepwell.driver.workers.lowering import Settings
from stepwell.driver.workers.parts import Part
from stepwell.driver.workers.pool import MOST_WORKERS, run_jobs, warm_up
from stepwell.driver.workers.step import Step
from stepwell.errors import InputError, UnsupportedError
from stepwell.export.module import STABLEHLO, Interface
from stepwell.frontends.model import Model
from stepwell.frontends.weights_file import save_weights
from stepwell.graph.choices import GRAPH
from stepwell.options import Options
from stepwell.runtime.arrays import Bytes
from stepwell.runtime.artifact import Artifact, Schedules
from stepwell.runtime.cpu import abi
from stepwell.runtime.description import Description
from stepwell.runtime.saved import Saved
from stepwell.targets import find_target, fingerprint, full_name


class Tuned(NamedTuple):
    """How far a search for schedules is."""

    seconds: float
    most_seconds: float
    candidates: int
    share: float  # of the untuned program's time, that the best so far takes


@dataclass
class Progress:
    """What a compilation has done so far. `changed` is called whenever that is more."""

    changed: Callable[["Progress"], None] = lambda progress: None
    step: Step | None = None
    is_cached: bool = False  # whether the whole program was
    parts: int = 0  # one for each kernel, and one for the host functions
    parts_cached: int = 0
    parts_compiled: int = 0
    seconds: Counter[Step] = field(default_factory=Counter)  # summed over workers
    tuned: Tuned | None = None

    def tell(self, tuned: Tuned) -> None:
        self.tuned = tuned
        self.changed(self)

    def start(self, step: Step) -> None:
        self.step = step
        self.changed(self)


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    description: Description
    constants: list[Bytes]  # weights that were in the IR; they follow the others


def settings_for(model: Model, target: str, options: Options, text_folder: Path | None = None) -> Settings:
    """Turn options into a worker's settings. Each folder that will get IR is checked, and given the weights."""
    dump_dir, overrides = (
        Path(options.dump_dir).absolute() if options.dump_dir else None,
        read_overrides(options.schedules),
    )
    if dump_dir:
        check_dump_folder(dump_dir, options.dump, pipeline.stage_numbers(find_target(target)), model.sources)
    folders = [folder for folder in (dump_dir, text_folder) if folder]
    for folder in folders:
        make_folder(folder)
    watching = options.verify_each, dump_dir, options.dump, save_weights(model, folders)
    return Settings(full_name(target), options.opt_level, *watching, precision=options.precision, schedules=overrides)


def build(model: Model, settings: Settings, progress: Progress | None = None) -> Built:
    progress = progress or Progress()
    choices = json.dumps([settings.precision, settings.schedules, settings.has_other_kernels], sort_keys=True)
    programs = _cache("program", settings, choices)
    if programs and (entry := programs.get(model.bytecode)):
        manifest, blocks = entry
        description, count, progress.is_cached = Description.from_data(manifest), manifest["code"], True
        code, constants, schedules = list(map(bytes, blocks[:count])), blocks[count:], manifest["schedules"]
    else:
        warm_up(MOST_WORKERS)
        whole = run(Job(model.bytecode, settings, PROGRAM), progress)
        assert whole.description
        description, constants, code, schedules = whole.description, whole.constants, [whole.code], whole.schedules
        if whole.parts:
            code, schedules = compile_parts(whole.parts, settings, progress)
        if chosen := {
            name: value for name, value in settings.schedules.get(GRAPH, {}).items() if name in whole.offered
        }:
            schedules[GRAPH] = chosen
        if programs:
            manifest = description.to_data() | {"code": len(code), "schedules": schedules}
            programs.put(model.bytecode, manifest, [*code, *constants])
    warn_of_wide_weights(description.wide_weights, model.weight_names, settings.precision)
    return Built(artifact_of(settings.target, description, code, schedules), description, constants)


def _cache(kind: str, settings: Settings, choices: str = "") -> Cache | None:
    """The cache for some settings, or None if they ask to watch the compiler at work."""
    is_watched = settings.dump_dir or settings.verify_each
    salt = f"{fingerprint(settings.target)} {settings.opt_level} {settings.without} {choices}"
    return None if is_watched else Cache(kind, salt)


def artifact_of(target: str, description: Description, code: Sequence[bytes], schedules: Schedules) -> Artifact:
    chosen, main = find_target(target), description.main
    # A plug-in that was written for the first version of the launch gets today's from the CPU's stages.
    known = dict.fromkeys([*chosen.runtime_functions, *[abi.LAUNCH] * (abi.COARSE_LAUNCH in chosen.runtime_functions)])
    imports = tuple(name for name in known if any(name.encode() in piece for piece in code))
    names = (GRAPH, *(launch.kernel for launch in main.launches))
    return Artifact(
        chosen.device,
        chosen.requirements,
        imports,
        tuple(code),
        main,
        description.prepare,
        {name: schedules[name] for name in names if name in schedules},
        description.weight_types,
    )


def compile_model(model: Model, settings: Settings, progress: Progress | None = None) -> Saved:
    """Compile a model to the parts of a program. The weights are not copied, and are still the source's own."""
    built = build(model, settings, progress)
    signature, weights = model.complete(built.description, built.constants)
    return Saved(built.artifact, signature, weights, model.state, prepared=False)


def run(job: Job, progress: Progress) -> Outcome:
    outcome: Outcome = run_jobs([job], progress.start)[0]
    progress.seconds.update(outcome.seconds)
    return outcome


def compile_parts(parts: list[Part], settings: Settings, progress: Progress) -> tuple[list[bytes], Schedules]:
    """Compile the parts that the cache lacks. Return all their code, and the schedules by the kernels' old names."""
    cache = _cache("kernel", settings)  # a part's key is a hash of its IR, with any fields that override its schedule
    entries = {part.key: entry for part in parts if cache and (entry := cache.get(part.key))}
    code = {key: bytes(blocks[0]) for key, (_, blocks) in entries.items()}
    schedules = {name: fields for manifest, _ in entries.values() for name, fields in manifest["schedules"].items()}
    missing = sorted((part for part in parts if part.key not in code), key=lambda part: -len(part.bytecode))
    names = {old: new for part in parts for old, new in part.names.items()}
    progress.parts, progress.parts_cached = len(parts), len(code)

    def keep(number: int, outcome: Outcome) -> None:
        code[missing[number].key] = outcome.code
        schedules.update(outcome.schedules)
        if cache:
            cache.put(missing[number].key, {"schedules": outcome.schedules}, [outcome.code])
        progress.parts_compiled += 1
        progress.seconds.update(outcome.seconds)
        progress.changed(progress)

    settings = replace(settings, schedules={})  # they are in the parts' IR by now
    try:
        run_jobs([Job(part.bytecode, settings, PART) for part in missing], progress.start, keep)
    except InputError as error:
        message = str(error)
        for old, new in names.items():
            message = message.replace(new, old)
        raise InputError(message) from None
    return [code[part.key] for part in parts], {old: schedules[new] for old, new in names.items() if new in schedules}


def require_untuned(model: Model, settings: Settings) -> None:
    """Refuse a dump so late that two ways of compiling it, which are to be compared, would give one program."""
    run(Job(model.bytecode, settings, UNTUNED), Progress())


def check_stage(target: str, stage: str) -> None:
    names = [*pipeline.stage_names(find_target(target)), STABLEHLO]
    if stage not in names:
        raise InputError(f"unknown stage {stage!r}; the stages of {target} are {', '.join(names)}")


def stage_text(model: Model, settings: Settings, stage: str, progress: Progress | None = None) -> str:
    progress = progress or Progress()
    job = _export(model, settings, progress) if stage == STABLEHLO else Job(model.bytecode, settings, stage)
    return run(job, progress).text


def _export(model: Model, settings: Settings, progress: Progress) -> Job:
    """Make the job that exports a model. StableHLO has no state, so an updated input becomes one more result."""
    if model.state:
        raise UnsupportedError("cannot export a model that updates its own buffers as StableHLO; pass them as inputs")
    linalg = run(Job(model.bytecode, settings, DESCRIBED), progress)
    bytecode, interface = model.bytecode, Interface((), (), model.weights)
    if linalg.bytecode:
        signature = model.whole_signature(linalg.signature)
        updates = (replace(signature.inputs[n], name=f"updated_{signature.inputs[n].name}") for n in signature.updated)
        bytecode = linalg.bytecode
        interface = Interface(signature.operands, (*signature.outputs, *updates), model.weights + linalg.constants)
    return Job(bytecode, settings, STABLEHLO, interface)
