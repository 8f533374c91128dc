"""Targets: what a compiler for one kind of hardware must provide, and how one is found by name."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, fields
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from stepwell.errors import InputError

if TYPE_CHECKING:  # a target's runtime may lie in this package, and must not load MLIR
    from torch_mlir import ir

    from stepwell.graph.accelerator import Accelerator
    from stepwell.graph.preferences import Preferences
    from stepwell.ir.stage import Stage
    from stepwell.lowering.schedules.neighbours import Neighbours


class Target(Protocol):
    """An entry point in the group `stepwell.targets`, called with what follows the colon in the target's name.

    Its `repr` goes into the cache's keys, so it must show all that the code depends on. It may also declare the
    fields of `Abilities`, and on its class `variants`, which lists what can follow the colon.
    """

    @property
    def device(self) -> str:
        """Where its kernels are placed, and its runtime's name in the group `stepwell.runtimes`."""

    @property
    def requirements(self) -> tuple[str, ...]:
        """What the runtime must find on a machine before it runs the code."""

    @property
    def runtime_functions(self) -> Sequence[str]:
        """The names of the runtime's functions that its code may call."""

    @property
    def preferences(self) -> Preferences: ...

    @property
    def listings(self) -> Sequence[str]:
        """The names of the stages after the last one in MLIR."""

    def stages(self, opt_level: int) -> Sequence[Stage]:
        """The stages after `kernels`. They may be given any subset of the module's functions."""

    def without(self, technique: str) -> Target:
        """The same target with no "tiling" or no "vectorization". Any other technique is not its own."""

    def listing(self, module: ir.Module, name: str) -> str: ...

    def emit(self, module: ir.Module) -> bytes:
        """Code that the runtime loads."""


@dataclass(frozen=True)
class Abilities:
    """The fields that a target may declare, with the values that they have where it does not."""

    accelerator: Accelerator | None = None  # which takes the contractions that suit it, and leaves all else to the CPU
    dialects: Sequence[Any] = ()  # classes of `torch_mlir.dialects.ext.Dialect`, loaded before any IR is read
    name: str = ""  # itself in full, if the name that it was given depends on this machine or on a file
    neighbouring_schedules: Neighbours | None = None  # from a kernel's schedule to the changes that `tune` tries

    @staticmethod
    def of(target: Target) -> Abilities:
        declared: list[Any] = [getattr(target, field.name, field.default) for field in fields(Abilities)]
        return Abilities(*declared)


_known: dict[str, EntryPoint] = {}


def _entry(family: str) -> EntryPoint | None:
    if family not in _known:  # looking takes milliseconds
        _known.update((entry.name, entry) for entry in entry_points(group="stepwell.targets"))
    return _known.get(family)


def find_target(name: str) -> Target:
    family, _, variant = str(name).partition(":")
    if not (entry := _entry(family)):
        raise InputError(f"unknown target {name!r}; the targets are {', '.join(sorted(_known))}")
    target: Target = entry.load()(variant)
    return target


def full_name(name: str) -> str:
    """A target's name with the variant that it picks for this machine, so that workers need not look again."""
    return Abilities.of(find_target(name)).name or name


def target_names() -> list[str]:
    """The name of every target, and of each variant that its class lists in `variants`."""
    entries = sorted(entry_points(group="stepwell.targets"), key=lambda entry: entry.name)
    return [f"{e.name}:{variant}".rstrip(":") for e in entries for variant in ("", *getattr(e.load(), "variants", ()))]


def fingerprint(name: str) -> str:
    """What tells a target's code from any other's, on this machine or another that shares its cache."""
    return f"{name} {find_target(name)!r} {_origin(name.partition(':')[0])}"


@functools.cache
def _origin(family: str) -> str:
    """The version of a target's package, and a hash of the file that defines it, or of all in its Python package."""
    entry = _known[family]
    path = Path(inspect.getfile(entry.load()))
    files = sorted(path.parent.rglob("*.py")) if path.with_name("__init__.py").exists() else [path]
    source = b"".join(map(Path.read_bytes, files))
    return f"{entry.dist and entry.dist.version} {hashlib.sha256(source).hexdigest()}"
