"""The file that lies beside a dump, with what the IR leaves out: the weights, the state and the signature."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import xxhash

from stepwell.frontends.model import Model
from stepwell.overwriting import has_mark, is_among, protect_foreign
from stepwell.runtime import container, manifest

_NAME = re.compile(rb"weights-[0-9a-f]{16}\.bin")
_KIND = "the weights of a dump"


def save_weights(model: Model, folders: Sequence[Path]) -> str:
    """Write the file to each folder and return its name.

    The name follows from the contents, so that no dump is ever paired with another's weights.
    """
    if not folders or not (model.weights or model.state or model.signature):
        return ""
    contents = {
        "kind": _KIND,
        "signature": model.signature and manifest.write_signature(model.signature),
        "is_whole": model.is_whole,
        "state": len(model.state),
    }
    *_, checksum = container.chunks(contents, model.state + model.weights)
    name = f"weights-{xxhash.xxh3_64_hexdigest(checksum)}.bin"
    paths = [folder / name for folder in folders]
    for path in paths:
        protect_foreign(path, has_mark(path, container.mark_of(_KIND)))
    for path in paths:
        if not is_among(path, model.sources):  # or else these very contents were read from it
            container.write(path, contents, model.state + model.weights, durable=False)
    return name


def weights_beside(dump: Path, data: bytes) -> Path | None:
    """Return the weights file that a dump's text or bytecode names, or None if it is not beside the dump."""
    name = _NAME.search(data)
    return path if name and (path := dump.with_name(name[0].decode())).exists() else None


def with_weights(model: Model, path: Path) -> Model:
    contents, blocks = container.read(path)
    signature, count = contents["signature"] and manifest.read_signature(contents["signature"]), contents["state"]
    weights, state, is_whole = blocks[count:], blocks[:count], contents["is_whole"]
    return replace(model, weights=weights, state=state, signature=signature, is_whole=is_whole, sources=(path,))
