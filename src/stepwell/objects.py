"""Compile a model for a C program: an object file, its header and its weights."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stepwell import driver
from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.runtime import container
from stepwell.runtime.files import replacing
from stepwell.targets import find_target
from stepwell.targets.cpu.standalone.header import header
from stepwell.targets.cpu.standalone.interface import Interface, WeightsFile, identifier
from stepwell.targets.cpu.standalone.link import LinkJob
from stepwell.targets.cpu.target import CpuTarget
from stepwell.workers.job import Job
from stepwell.workers.lowering import Settings
from stepwell.workers.pool import run_jobs


def write_object(model: Model, settings: Settings, path: Path, progress: driver.Progress) -> list[Path]:
    """Return the three files. The names that C sees start with the stem of `path`."""
    target, paths = find_target(settings.target), [path, path.with_suffix(".h"), path.with_suffix(".weights")]
    if not isinstance(target, CpuTarget) or target.launchers:
        raise UnsupportedError(f"only a CPU target can be compiled to an object file, and not {settings.target!r}")
    if path.suffix.lower() in (".h", ".weights"):
        raise InputError(f"{path} is the name that a file beside the object file gets; end it in .o")
    lowered = driver.run(Job(model.bytecode, settings, "llvm-ir"), progress)
    description = lowered.description
    assert description
    signature, weights = model.complete(description, lowered.constants)
    if signature.computed:
        raise UnsupportedError(f"an object file cannot compute the size {signature.computed[0].text}; fix the shapes")

    manifest, blocks = {"kind": "the weights of an object file"}, [*model.state, *weights]
    chunks, offsets = list(container.chunks(manifest, blocks)), tuple(container.offsets(manifest, blocks))
    file = WeightsFile(sum(map(len, chunks)), chunks[-1], offsets[: len(model.state)], offsets[len(model.state) :])
    flat = replace(signature, parameters={}, results=0, assemble=None)  # which a worker can unpickle
    interface = Interface(identifier(path.stem), target.requirements, flat, description.main, description.prepare, file)
    (code,) = run_jobs([LinkJob(lowered.text, target.machine.processor, interface)])
    with ExitStack() as stack:  # none is replaced until all are written
        for its, contents in zip(paths, ([code], [header(interface).encode()], chunks)):
            stack.enter_context(replacing(its)).writelines(contents)
    return paths
