"""Parse a file's bytes, and say where they are wrong."""

import re
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs import _stablehlo

from stepwell.errors import CompileError, InputError, InvalidModelError, UnsupportedError
from stepwell.frontends.mlir.limits import MOST_BRACKETS
from stepwell.frontends.mlir.source import Source
from stepwell.ir.mlir.context import all_operations, context, describe, position, to_bytecode
from stepwell.ir.mlir.marks import TARGET, mark
from stepwell.ir.operations import check_operations

_BYTECODE = b"ML\xefR"
_UNNAMED = "-"  # what the parser calls a text
_UNREGISTERED = ("stepwell", "mhlo", "sdy")  # dialects that we read in generic syntax
_UNKNOWN = re.compile(r"custom op '[^']*' is unknown|not found for custom op|unregistered operation|unknown dialect")
_TOKENS = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|//[^\r\n]*|->|[<>]=|([\[({<])|([\])}>])')


def parse(source: Source) -> tuple[ir.Module, list[Any]]:
    """Parse and verify a file, and list its operations. Those with no location get their place in the file."""
    is_text = not source.data.startswith(_BYTECODE)
    text = _decode(source) if is_text else ""
    _check_brackets(source.name, text)
    try:
        module = ir.Module.parse(text if is_text else source.data)
    except ir.MLIRError as error:
        problem = describe(error, {_UNNAMED: source.name})
        problem = problem if problem.startswith(source.name) else f"{source.name}: {problem}"
        if _UNKNOWN.search(problem):
            raise UnsupportedError(problem) from None
        raise InputError(problem if is_text else f"{problem} (it is truncated, or not valid MLIR bytecode)") from None
    if any(op.operation.name.startswith("vhlo.") for op in module.body.operations):
        module = _portable_artifact(source, module)
    operations = all_operations(module)
    for op in operations:
        place = op.location
        if isinstance(place, ir.FileLineColLoc) and place.filename == _UNNAMED and is_text:
            op.location = ir.Location.file(source.name, place.start_line, place.start_col)
        elif isinstance(place, ir.UnknownLoc) or (isinstance(place, ir.FileLineColLoc) and place.filename == _UNNAMED):
            op.location = ir.Location.name(source.name)
    for name, op in {op.name: op for op in reversed(operations)}.items():
        if not context().is_registered_operation(name) and name.partition(".")[0] not in _UNREGISTERED:
            offset = text.find(f'"{name}"')
            where = _line_and_column(source.name, text, offset) if offset >= 0 else position(op.location)
            target = mark(module, TARGET)  # which may bring the dialect
            hint = f", in a dump that needs target {target!r}" if target else ""
            raise UnsupportedError(f"{where}: the operation `{name}` is unknown{hint}")
    try:
        check_operations(operations, f"in {source.name}")
    except CompileError as error:  # here it is the file's fault, and not the compiler's
        raise InvalidModelError(str(error)) from None
    return module, operations


def _decode(source: Source) -> str:
    try:
        return source.data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode()
        where = _line_and_column(source.name, before, len(before))
        raise InputError(f"{where}: the file is not UTF-8 text or MLIR bytecode: save it as UTF-8") from None


def _portable_artifact(source: Source, module: ir.Module) -> ir.Module:
    try:
        return _stablehlo.deserialize_portable_artifact(context(), to_bytecode(module))
    except ValueError:
        raise InputError(f"{source.name} is not a valid StableHLO portable artifact") from None


def _check_brackets(name: str, text: str) -> None:
    """Refuse brackets that are nested so deeply that the recursive parser would overflow its stack."""
    depth = 0
    for token in _TOKENS.finditer(text):
        depth += 1 if token[1] else -1 if token[2] and depth else 0
        if depth > MOST_BRACKETS:
            where = _line_and_column(name, text, token.start())
            raise UnsupportedError(f"{where}: brackets are nested more than {MOST_BRACKETS} deep, which is the limit")


def _line_and_column(name: str, text: str, offset: int) -> str:
    line, start = text.count("\n", 0, offset) + 1, text.rfind("\n", 0, offset)
    return f"{name}:{line}:{offset - start}"
