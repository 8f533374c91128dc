"""Hand an MLIR file to the compiler, unparsed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell.frontends.model import Model, example_shapes
from stepwell.frontends.weights_file import weights_beside, with_weights
from stepwell.options import Options
from stepwell.runtime.arrays import kind_of
from stepwell.runtime.files import read_source

_MAGIC = b"stepwell-source "


@dataclass(frozen=True)
class Source:
    """An unparsed file, which is sent to a worker in place of a module's bytecode."""

    name: str
    shapes: dict[str, list[int]] | list[list[int]] | None  # of the example inputs, by name or by position
    data: bytes
    has_weights: bool = False  # whether it is a dump, with its weights beside it

    def pack(self) -> bytes:
        return b"".join([_MAGIC, json.dumps([self.name, self.shapes, self.has_weights]).encode(), b"\n", self.data])

    @staticmethod
    def unpack(packed: bytes) -> "Source | None":
        if not packed.startswith(_MAGIC):
            return None
        header, _, data = packed.partition(b"\n")
        name, shapes, has_weights = json.loads(header.removeprefix(_MAGIC))
        return Source(name, shapes, data, has_weights)


def import_model(source: Path, example_inputs: Any, options: Options) -> Model:
    return import_bytes(source, read_source(source), example_inputs)


def import_bytes(path: Path, data: bytes, examples: Any) -> Model:
    name, shapes = str(path).encode(errors="replace").decode(), None
    if examples is not None:
        by_name = isinstance(examples, Mapping)
        count = len(examples) if isinstance(examples, tuple | list) else int(bool(kind_of(examples)))
        given = example_shapes(examples, list(examples) if by_name else [str(number) for number in range(count)])
        named = {key: list(shape) for key, shape in given.items()}
        shapes = named if by_name else list(named.values())
    weights = weights_beside(path, data)
    model = Model(Source(name, shapes, data, bool(weights)).pack())
    return with_weights(model, weights) if weights else model
