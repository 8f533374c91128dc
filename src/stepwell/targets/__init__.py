"""Targets: what a compiler for one kind of hardware must provide, and how one is found by name."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Protocol

from torch_mlir import ir

from stepwell.errors import InputError
from stepwell.graph.preferences import Preferences
from stepwell.ir.stage import Stage


class Target(Protocol):
    """An entry point in the group `stepwell.targets`, called with what follows the colon in the target's name."""

    @property
    def device(self) -> str:
        """Where its kernels are placed, and its runtime's name in the group `stepwell.runtimes`."""

    @property
    def requirements(self) -> tuple[str, ...]:
        """What the runtime must find on a machine before it runs the code."""

    @property
    def preferences(self) -> Preferences: ...

    @property
    def listings(self) -> Sequence[str]:
        """The names of the stages after the last one in MLIR."""

    def stages(self, opt_level: int) -> Sequence[Stage]:
        """The stages after `kernels`. They may be given any subset of the module's functions."""

    def listing(self, module: ir.Module, name: str) -> str: ...

    def emit(self, module: ir.Module) -> bytes:
        """Code that the runtime loads."""


def find_target(name: str) -> Target:
    known = entry_points(group="stepwell.targets")
    family, _, variant = str(name).partition(":")
    if family not in known.names:
        raise InputError(f"unknown target {name!r}; the targets are {', '.join(sorted(known.names))}")
    target: Target = known[family].load()(variant)
    return target
