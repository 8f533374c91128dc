"""A program's description as the plain data that a saved file holds. `docs/format.md` lists the fields."""

import math
from dataclasses import asdict
from typing import Any

from stepwell.errors import UnsupportedError
from stepwell.runtime.artifact import Artifact, Check, Entry, Launch
from stepwell.runtime.formula import ComputedSize
from stepwell.runtime.signature import Signature, Symbol, TensorSpec
from stepwell.runtime.structure import Constant, Nested, Number, Part, Printed, Tree

_PLAIN = (type(None), bool, int, float, str)


def _write_part(part: Part) -> Any:
    if isinstance(part, Tree):
        return _write_part(part.plain)
    if isinstance(part, Constant):
        return {"constant": part.value} if type(part.value) in _PLAIN else {"printed": repr(part.value)}
    if isinstance(part, Number):
        return {"number": part.formula}
    if isinstance(part, Nested):
        for key in part.children:
            if type(key) not in _PLAIN:
                raise UnsupportedError(f"cannot save a program with the key {key!r}: keys must be strings or numbers")
        return {part.kind: [[key, _write_part(child)] for key, child in part.children.items()]}
    return part


def _read_part(data: Any) -> Part:
    if isinstance(data, int):
        return data
    ((kind, content),) = data.items()
    if kind in ("constant", "printed"):
        return Constant(content if kind == "constant" else Printed(content))
    return Number(content) if kind == "number" else Nested(kind, {key: _read_part(child) for key, child in content})


def write_signature(signature: Signature) -> dict[str, Any]:
    return {
        "parameters": {name: _write_part(part) for name, part in signature.parameters.items()},
        "results": _write_part(signature.results),
        **{kind: list(map(asdict, getattr(signature, kind))) for kind in ("inputs", "outputs", "state", "computed")},
        "symbols": [asdict(s) | {"high": s.high if s.high < math.inf else None} for s in signature.symbols],
        "updated": signature.updated,
        "random": signature.is_random,
    }


def read_signature(data: dict[str, Any]) -> Signature:
    inputs, outputs, state = (
        tuple(TensorSpec(spec["name"], spec["dtype"], tuple(spec["shape"])) for spec in data[kind])
        for kind in ("inputs", "outputs", "state")
    )
    return Signature(
        {name: _read_part(part) for name, part in data["parameters"].items()},
        _read_part(data["results"]),
        inputs,
        outputs,
        tuple(Symbol(**s | {"high": math.inf if s["high"] is None else s["high"]}) for s in data["symbols"]),
        tuple(ComputedSize(**size) for size in data["computed"]),
        state,
        tuple(data["updated"]),
        is_random=data.get("random", False),
    )


def read_entry(data: dict[str, Any]) -> Entry:
    """Rebuild an entry from the data that `asdict` gives."""
    fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
    fields["launches"] = tuple(Launch(**launch) for launch in data["launches"])
    fields["stops"] = tuple(stop and Check(**stop) for stop in data["stops"])
    fields["overwrites"] = tuple(map(tuple, data.get("overwrites", ())))
    return Entry(**fields)


def write_artifact(artifact: Artifact) -> dict[str, Any]:
    """An artifact as plain data, with the number of its pieces of code in place of the code."""
    return asdict(artifact) | {"code": len(artifact.code)}


def read_artifact(data: dict[str, Any], blocks: list[Any]) -> Artifact:
    """Rebuild an artifact from its plain data, and from its code, which is in the first blocks."""
    return Artifact(
        data["device"],
        tuple(data["requirements"]),
        tuple(data["imports"]),
        tuple(map(bytes, blocks[: data["code"]])),
        read_entry(data["main"]),
        data["prepare"] and read_entry(data["prepare"]),
        data.get("schedules", {}),
        tuple(data.get("weight_types", ())),
    )
