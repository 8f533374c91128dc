"""Copy into a bundle the code that runs it: its script, the runner, and Stepwell's own runtime."""

import hashlib
import json
import shutil
from importlib import metadata
from pathlib import Path

import stepwell
from stepwell.runtime import container

HERE = Path(__file__).parent
RUNNER = Path("benchmarks/gpu_bundle/runner")
RUNTIME = ("__init__.py", "errors.py", "loading.py", "locks.py", "options.py", "runtime")  # in the package
_CHECKSUM_BYTES = 16


def _copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, destination)


def _write_metadata(folder):
    """Write what an installation would, by which the runtime finds a device's part of itself."""
    about = folder / f"stepwell-{stepwell.__version__}.dist-info"
    about.mkdir()
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: stepwell\nVersion: {stepwell.__version__}\n")
    entries = metadata.distribution("stepwell").entry_points.select(group="stepwell.runtimes")
    lines = [f"{entry.name} = {entry.value}\n" for entry in entries if entry.module.startswith("stepwell.runtime.")]
    (about / "entry_points.txt").write_text("".join(["[stepwell.runtimes]\n", *lines]))


def _write_checksums(folder):
    """List the checksum of each program, and of each piece of its code, for the stand-in for `xxhash`."""
    checksums = {}
    for path in folder.rglob("*.stepwell"):
        contents, blocks = container.read(path)
        for data in (path.read_bytes(), *map(bytes, blocks[: contents["artifact"]["code"]])):
            checksums[hashlib.sha256(data[:-_CHECKSUM_BYTES]).hexdigest()] = data[-_CHECKSUM_BYTES:].hex()
    (folder / RUNNER / "stand_ins/checksums.json").write_text(json.dumps(checksums))


def carry_code(folder):
    """Add the code to a folder that has its programs already."""
    for name in RUNTIME:
        _copy(Path(stepwell.__file__).parent / name, folder / "stepwell" / name)
    _write_metadata(folder)
    _copy(HERE / "run.py", folder / "run.py")
    _copy(HERE / "runner", folder / RUNNER)
    for package in RUNNER.parents[:-1]:
        (folder / package / "__init__.py").touch()
    _write_checksums(folder)
