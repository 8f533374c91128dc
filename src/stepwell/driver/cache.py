"""Compiled programs and kernels on disk: one checksummed file for each, replaced atomically, so nothing is locked."""

import errno
import functools
import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import platformdirs

from stepwell.errors import InputError
from stepwell.runtime import container
from stepwell.runtime.arrays import Bytes

DEFAULT_MEGABYTES = 512
_TRIMMED_TO = 0.8  # of the limit, so that a full cache is not listed at every write
_room: dict[tuple[Path, int], int] = {}  # by folder and limit: what this process may write before it looks again


def folder() -> Path:
    """Return the cache's folder. Raises an OSError if none is chosen and the user has no home."""
    if chosen := os.environ.get("STEPWELL_CACHE_DIR"):
        return Path(chosen).absolute()
    with suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("stepwell")).is_absolute():
            return usual
    raise OSError(errno.ENOENT, "this user has no home folder")


def make_private(path: Path) -> None:
    """Make a folder that only this user can open, since whoever writes to the cache chooses the code that runs."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def limit() -> int:
    """Return the most bytes that the cache may hold."""
    text = os.environ.get("STEPWELL_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"STEPWELL_CACHE_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 1e6)


def source_files() -> list[Path]:
    """Every Python file of the whole package, since any of them can change the generated code."""
    return sorted(Path(__file__).parents[1].rglob("*.py"))


@functools.cache
def _compiler() -> str:
    """Identify this compiler by its versions and a hash of its source, which can change under one version."""
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    return " ".join([*map(version, ("stepwell", "torch-mlir", "llvmlite")), digest.hexdigest()])


@dataclass(frozen=True)
class Cache:
    """The entries of one kind, for one target and set of options. A failure of any sort is a miss."""

    kind: str
    settings: str

    def _path(self, key: bytes) -> Path:
        salt = hashlib.sha256(f"{_compiler()} {self.settings}".encode()).digest()
        return folder() / "compiled" / f"{self.kind}-{hashlib.sha256(salt + key).hexdigest()[:32]}"

    def get(self, key: bytes) -> tuple[dict[str, Any], list[Bytes]] | None:
        if not limit():
            return None
        with suppress(OSError, InputError):
            path = self._path(key)
            manifest, blocks = container.parse(container.aligned(path.read_bytes()), path.name)
            with suppress(OSError):
                os.utime(path)
            return (manifest, blocks) if manifest.get("entry") == path.name else None
        return None

    def put(self, key: bytes, manifest: dict[str, Any], blocks: Sequence[container.Block]) -> None:
        max_bytes = limit()
        if sum(map(len, blocks)) >= max_bytes:
            return
        with suppress(OSError):
            path = self._path(key)
            make_private(path.parent)
            container.write(path, manifest | {"kind": "a cache entry", "entry": path.name}, blocks, durable=False)
            room = _room.get((path.parent, max_bytes), 0) - path.stat().st_size
            _room[path.parent, max_bytes] = room if room >= 0 else _trim(max_bytes)


def entries() -> list[tuple[Path, os.stat_result]]:
    """List every file in the cache, reproducers and leftovers included, with the least recently used first."""
    files = []
    for part in ("compiled", "reproducers"):
        with suppress(OSError):
            for path in (folder() / part).iterdir():
                with suppress(OSError):  # another process has removed it
                    files.append((path, path.stat()))
    return sorted(files, key=lambda entry: entry[1].st_mtime_ns)


def _trim(max_bytes: int) -> int:
    """Delete old files if the cache is too large. Return how much this process may write before it looks again."""
    files = entries()
    total = sum(status.st_size for _, status in files)
    for path, status in files if total > max_bytes else ():
        if total > max_bytes * _TRIMMED_TO:
            path.unlink(missing_ok=True)
            total -= status.st_size
    return min(max_bytes - total, int(max_bytes * (1 - _TRIMMED_TO)))  # others may be writing too


def clear() -> None:
    for part in ("compiled", "reproducers"):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder() / part)
