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

import stepwell
from stepwell.errors import InputError
from stepwell.runtime import container
from stepwell.runtime.arrays import Bytes

DEFAULT_MEGABYTES = 512
_TRIMMED_TO = 0.8  # of the limit, so that a full cache is not listed at every write
_room: dict[tuple[Path, int], int] = {}  # by folder and limit: what this process may write before it looks again


def folder() -> Path:
    """An OSError if the user has no home."""
    if chosen := os.environ.get("STEPWELL_CACHE_DIR"):
        return Path(chosen).absolute()
    with suppress(RuntimeError):
        if (usual := platformdirs.user_cache_path("stepwell")).is_absolute():
            return usual
    raise OSError(errno.ENOENT, "this user has no home folder")


def make_private(path: Path) -> None:
    """Whoever can write to the cache can choose the code that its user runs."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def limit() -> int:
    """In bytes."""
    text = os.environ.get("STEPWELL_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"STEPWELL_CACHE_MB must be a number of megabytes, not {text!r}")
    return int(float(text) * 1e6)


def source_files() -> list[Path]:
    """Every Python file of the whole package, since any of them can change the generated code."""
    return sorted(Path(stepwell.__file__).parent.rglob("*.py"))


@functools.cache
def _compiler() -> str:
    """The versions, and the source as well, which changes under one version while it is being worked on."""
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
        most = limit()
        if sum(map(len, blocks)) >= most:
            return
        with suppress(OSError):
            path = self._path(key)
            make_private(path.parent)
            container.write(path, manifest | {"kind": "a cache entry", "entry": path.name}, blocks, durable=False)
            room = _room.get((path.parent, most), 0) - path.stat().st_size
            _room[path.parent, most] = room if room >= 0 else _trim(most)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Every file, with reproducers and what killed writers left. The least recently used come first."""
    found = []
    for part in ("compiled", "reproducers"):
        with suppress(OSError):
            for path in (folder() / part).iterdir():
                with suppress(OSError):  # another process has removed it
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime_ns)


def _trim(most: int) -> int:
    """Return the room that this process may fill before it must look again."""
    found = entries()
    total = sum(status.st_size for _, status in found)
    for path, status in found if total > most else ():
        if total > most * _TRIMMED_TO:
            path.unlink(missing_ok=True)
            total -= status.st_size
    return min(most - total, int(most * (1 - _TRIMMED_TO)))  # others may be writing too


def clear() -> None:
    for part in ("compiled", "reproducers"):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder() / part)
