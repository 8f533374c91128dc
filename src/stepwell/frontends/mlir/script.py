"""Carry the script of the option `transform` to the worker, and put it in the module as if the source had held it."""

from dataclasses import replace
from pathlib import Path

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.frontends.mlir.parse import parse
from stepwell.frontends.mlir.source import Source
from stepwell.frontends.model import Model
from stepwell.ir.written.scripts import put_script, script_operations, take_script
from stepwell.runtime.files import read_source

_MAGIC = b"stepwell-script "


def with_script(model: Model, path: Path) -> Model:
    """Pack a script in front of a model's bytecode, which also makes it a part of the cache's key."""
    script = Source(str(path).encode(errors="replace").decode(), None, read_source(path)).pack()
    packed = b"".join([_MAGIC, b"%d\n" % len(script), script, model.bytecode])
    return replace(model, bytecode=packed, sources=(*model.sources, path))


def split_script(packed: bytes) -> tuple[Source | None, bytes]:
    """The script that `with_script` put in front, if it did, and the model's own bytecode."""
    if not packed.startswith(_MAGIC):
        return None, packed
    header, _, rest = packed.partition(b"\n")
    length = int(header.removeprefix(_MAGIC))
    return Source.unpack(rest[:length]), rest[length:]


def add_script(module: ir.Module, source: Source) -> None:
    if script_operations(module):
        raise InputError(f"the source holds a script already, so the option 'transform' cannot add {source.name}")
    holder, _ = parse(source)
    if (script := take_script(holder)) is None:
        raise InputError(f"{source.name} holds no script: it needs a `transform.named_sequence @__transform_main`")
    put_script(module, script)
