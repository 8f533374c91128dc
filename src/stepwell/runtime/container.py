"""A checksummed file of one JSON manifest and some aligned blocks of bytes, as `docs/format.md` describes it."""

import itertools
import json
import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from stepwell.errors import InputError
from stepwell.runtime.arrays import ALIGNMENT, Bytes, allocate
from stepwell.runtime.files import open_source, replacing

Block: TypeAlias = Any  # `bytes`, or a NumPy array of bytes
MAGIC = b"STEPWELL"
VERSION = 2
_HEADER = struct.Struct("<8sIIQ")  # the magic, the version, the manifest's length, the file's length
_CHECKSUM_BYTES = 16


def chunks(manifest: dict[str, Any], blocks: Sequence[Block]) -> Iterator[Block]:
    """The file's bytes, in order."""
    text = json.dumps(manifest | {"blocks": [len(block) for block in blocks]}, separators=(",", ":")).encode()
    parts, end = [text], _HEADER.size + len(text)
    for block in blocks:
        parts += [bytes(-end % ALIGNMENT), block]
        end += -end % ALIGNMENT + len(block)
    checksum = xxhash.xxh3_128()
    for part in (_HEADER.pack(MAGIC, VERSION, len(text), end + _CHECKSUM_BYTES), *parts):
        checksum.update(part)
        yield part
    yield checksum.digest()


def mark_of(kind: str) -> bytes:
    """A regular expression for the start of a file whose manifest begins with this `kind`."""
    return rb'\A%s.{%d}\{"kind":"%s"' % (MAGIC, _HEADER.size - len(MAGIC), kind.encode())


def offsets(manifest: dict[str, Any], blocks: Sequence[Block]) -> list[int]:
    """Where each block starts in the file."""
    return list(itertools.accumulate(map(len, chunks(manifest, blocks))))[2:-1:2]


def write(path: Path, manifest: dict[str, Any], blocks: Sequence[Block], durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.writelines(chunks(manifest, blocks))


def read(path: Path) -> tuple[dict[str, Any], list[Bytes]]:
    """Read a file's manifest and its blocks. The blocks are mapped, not copied."""
    with open_source(path) as file:
        try:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be mapped into memory: {error}") from None
    return parse(np.frombuffer(mapping, np.uint8), str(path))


def aligned(data: bytes) -> Bytes:
    """An aligned copy of a file's bytes, in which `parse` finds the blocks aligned as in a mapped file."""
    copy = allocate(len(data))
    copy[:] = np.frombuffer(data, np.uint8)
    return copy


def parse(data: Bytes, name: str) -> tuple[dict[str, Any], list[Bytes]]:
    if not MAGIC.startswith(data[: len(MAGIC)].tobytes()):
        raise InputError(f"{name} is not a file that Stepwell saved; `stepwell.compile` takes a model's file")
    if len(data) < _HEADER.size:
        raise InputError(f"{name} is truncated: it has only {len(data)} bytes")
    _, version, length, total = _HEADER.unpack_from(data.data)
    if version > VERSION:
        raise InputError(
            f"{name} is in format {version}, which is newer than this Stepwell reads (up to {VERSION}): "
            "upgrade Stepwell, or compile the model again"
        )
    if len(data) != total:
        problem = "is truncated" if len(data) < total else "is damaged"
        raise InputError(f"{name} {problem}: it has {len(data)} bytes, and should have {total}")
    if xxhash.xxh3_128_digest(data[:-_CHECKSUM_BYTES].data) != data[-_CHECKSUM_BYTES:].tobytes():
        raise InputError(f"{name} is damaged: its checksum does not match its contents")
    end, blocks = _HEADER.size + length, []
    manifest = json.loads(data[_HEADER.size : end].tobytes())
    for size in manifest["blocks"]:
        end += -end % ALIGNMENT + size
        blocks.append(data[end - size : end])
    return manifest, blocks
