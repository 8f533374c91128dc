"""The process's one MLIR context, modules to and from bytes, and the locations of operations."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from torch_mlir import ir
from torch_mlir._mlir_libs import _mlir, _stablehlo, _torchMlir
from torch_mlir.passmanager import PassManager

from stepwell.errors import CompileError
from stepwell.locks import fork_safe_lock

_LOCK = fork_safe_lock()  # the context is not safe for concurrent use


@cache
def context() -> ir.Context:
    result = ir.Context()
    result.enable_multithreading(False)  # its threads would not survive a fork
    result.allow_unregistered_dialects = True  # for the `stepwell` dialect
    _torchMlir.register_dialect(result)
    _stablehlo.register_dialect(result)
    _stablehlo.register_stablehlo_passes()
    # chlo, vhlo and tm_tensor load only once a pass that needs them has run. That takes a few milliseconds.
    loaders = "func.func(convert-torch-to-stablehlo,convert-torch-to-tmtensor),stablehlo-legalize-to-vhlo"
    PassManager.parse(f"builtin.module({loaders})", result).run(ir.Module.parse("", result).operation)
    return result


@contextmanager
def building() -> Iterator[None]:
    """Enter the context, as everything that creates IR must."""
    with _LOCK, context(), ir.Location.unknown():
        # The bindings import a dialect's Python classes at the sight of one operation, which for torch takes a second.
        searched, _mlir.globals.dialect_search_modules = _mlir.globals.dialect_search_modules, []
        try:
            yield
        finally:
            _mlir.globals.dialect_search_modules = searched


def load_dialects(dialects: Iterable[Any]) -> None:
    """Load those of some dialects that the context lacks. Each is a subclass of `torch_mlir.dialects.ext.Dialect`."""
    for dialect in dialects:
        if not context().is_dialect_loaded(dialect.name):
            dialect.load()


def to_bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def to_text(module: ir.Module) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, assume_verified=True))


def is_within(op: Any, name: str) -> bool:
    """Whether an operation is in a region, at any depth, of one that has a given name."""
    return op.parent is not None and (op.parent.name == name or is_within(op.parent, name))


def functions(module: ir.Module) -> list[Any]:
    return [op for op in module.operation.regions[0].blocks[0].operations if op.operation.name == "func.func"]


def name_of(func: Any) -> str:
    return str(func.attributes["sym_name"].value)


def entry_function(module: ir.Module) -> Any:
    """The function `main`, or None if there is none."""
    return next((func for func in functions(module) if name_of(func) == "main"), None)


def all_operations(root: Any) -> list[Any]:
    operations, advance = [], ir.WalkResult.ADVANCE

    def visit(op: Any) -> Any:
        operations.append(op)
        return advance

    root.operation.walk(visit)
    return operations


def run_passes(module: ir.Module, *passes: str) -> None:
    """Run upstream passes. Handles to operations in the module are invalid afterwards."""
    try:
        _manager(passes, module.context).run(module.operation)
    except ir.MLIRError as error:
        raise CompileError(str(error)) from None


@lru_cache(maxsize=64)
def _manager(passes: tuple[str, ...], context: ir.Context) -> PassManager:
    """A manager is kept, since collecting a pass's patterns can take longer than running it on one kernel."""
    manager = PassManager.parse(f"builtin.module({','.join(passes)})", context)
    manager.enable_verifier(False)  # each stage is verified once, at its end
    return manager


def fused(*locations: Any) -> Any:
    """The location of an operation that does the work of several. The first stays the one that messages name."""
    known = [location for location in locations if location is not None]
    return ir.Location.fused(known) if len(known) > 1 else next(iter(known), None)


def with_note(location: Any, note: str) -> Any:
    """A location that also carries a sentence for `stepwell explain`."""
    return ir.Location.fused([location or ir.Location.unknown()], ir.StringAttr.get(note))


def notes(location: Any) -> list[str]:
    """The sentences that `with_note` put anywhere in a location."""
    if not isinstance(location, ir.FusedLoc):
        return []
    metadata = location.metadata and location.metadata.maybe_downcast()
    own = [metadata.value] if isinstance(metadata, ir.StringAttr) else []
    return list(dict.fromkeys([*own, *(note for part in location.locations for note in notes(part))]))


def in_layer(location: Any, layer: str) -> Any:
    """A location that also names the model's layer. It prints as `callsite("aten.relu"(...) at "block.0.act")`."""
    return ir.Location.callsite(location, [ir.Location.name(layer)]) if layer else location


class Origin(NamedTuple):
    """One operator or node of the source. A field that the front end does not give is empty."""

    name: str
    line: str  # as `file:line`
    layer: str = ""


def origins(location: Any) -> list[tuple[str, str]]:
    """The name and the `file:line` of each operator or node in a location. Either may be empty."""
    if isinstance(location, ir.FusedLoc):
        return list(dict.fromkeys(origin for part in location.locations for origin in origins(part)))
    if _layer_of(location):
        return origins(location.callee)
    places = list(_places(location))
    names = [place.name_str for place in places if isinstance(place, ir.NameLoc)]
    has_line = any(isinstance(place, ir.FileLineColLoc) for place in places)
    return [(names[-1] if names else "", source_line(location) if has_line else "")] if places else []


def origins_with_layers(location: Any) -> list[Origin]:
    """The operators or nodes that a location stands for, each with its layer, and with the main one first."""
    if isinstance(location, ir.FusedLoc):
        return list(dict.fromkeys(origin for part in location.locations for origin in origins_with_layers(part)))
    return [Origin(name, line, _layer_of(location)) for name, line in origins(location)]


def _layer_of(location: Any) -> str:
    """The layer that `in_layer` gave a location, or an empty string. Other importers' callers have lines."""
    caller = location.caller if isinstance(location, ir.CallSiteLoc) else None
    is_layer = isinstance(caller, ir.NameLoc) and isinstance(caller.child_loc, ir.UnknownLoc)
    return str(caller.name_str) if caller and is_layer else ""


def source_line(location: Any) -> str:
    """The user's `file:line` or node that an operation came from, or an empty string."""
    places = list(_places(location))
    lines = (f"{place.filename}:{place.start_line}" for place in places if isinstance(place, ir.FileLineColLoc))
    return next(lines, "") or (str(places[0].name_str) if places else "")


def without_folders(place: str) -> str:
    """Shorten a place that `source_line` gave to the name of its file, for a program that may go to other machines."""
    file = re.match(r".*?(?=:\d+(:|$))|/.*", place)  # a node's name may have slashes too, but has no line
    return PurePath(file[0]).name + place[file.end() :] if file else place


def position(location: Any, names: Mapping[str, str] = {}) -> str:
    """The `file:line:column` or the node that an operation came from. `names` renames files."""
    for place in _places(location):
        if isinstance(place, ir.FileLineColLoc):
            name = names.get(place.filename, place.filename)
            return f"{name}:{place.start_line}:{place.start_col}" if place.start_line else name
    return source_line(location)


def describe(error: Any, names: Mapping[str, str] = {}) -> str:
    """The first thing that an `ir.MLIRError` reports, in short."""
    for diagnostic in error.error_diagnostics:
        where = position(ir.Location.from_attr(diagnostic.location.attr), names)  # this downcasts the location
        return ": ".join(filter(None, (where, diagnostic.message[:500].strip())))
    return str(error)


def _places(location: Any) -> Iterator[Any]:
    """The lines and names in a location, innermost first."""
    if isinstance(location, ir.CallSiteLoc | ir.FusedLoc):
        for part in location.locations if isinstance(location, ir.FusedLoc) else (location.callee, location.caller):
            yield from _places(part)
    elif isinstance(location, ir.NameLoc):
        yield from _places(location.child_loc)
        yield location
    elif isinstance(location, ir.FileLineColLoc):
        yield location
