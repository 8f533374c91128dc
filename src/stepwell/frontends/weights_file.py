"""The file that lies beside a dump, with what the IR leaves out: the weights, the state and the signature."""

import re
from dataclasses import replace
from pathlib import Path

import xxhash

from stepwell.frontends.model import Model
from stepwell.runtime import container, manifest

_NAME = re.compile(rb"weights-[0-9a-f]{16}\.bin")


def save_weights(model: Model, folder: Path) -> str:
    """Return its name, which follows from its contents, so that no dump is ever paired with another's weights."""
    if not (model.weights or model.state or model.signature):
        return ""
    contents = {
        "kind": "the weights of a dump",
        "signature": model.signature and manifest.write_signature(model.signature),
        "is_whole": model.is_whole,
        "state": len(model.state),
    }
    *_, checksum = container.chunks(contents, model.state + model.weights)
    name = f"weights-{xxhash.xxh3_64_hexdigest(checksum)}.bin"
    container.write(folder / name, contents, model.state + model.weights, durable=False)
    return name


def weights_beside(dump: Path, data: bytes) -> Path | None:
    """The file that a dump's text or bytecode names, if it is there."""
    found = _NAME.search(data)
    return path if found and (path := dump.with_name(found[0].decode())).exists() else None


def with_weights(model: Model, path: Path) -> Model:
    contents, blocks = container.read(path)
    signature, count = contents["signature"] and manifest.read_signature(contents["signature"]), contents["state"]
    return replace(
        model, weights=blocks[count:], state=blocks[:count], signature=signature, is_whole=contents["is_whole"]
    )
