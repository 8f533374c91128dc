"""The choices that the graph passes make for speed before there are kernels, which a user or the tuner may override.

Each is named by its kind and by the loops of its operation, as in `winograd 56x56x64x3x3x64`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwell.errors import InputError
from stepwell.ir.loops.function import Node

GRAPH = "graph"  # their entry among the kernels' schedules
PANEL, PIPELINE, WINOGRAD = "panel", "pipeline", "winograd"


def loops_text(node: Node) -> str:
    return "x".join(str(size) if isinstance(size, int) else "?" for size in node.sizes)


def choice_name(kind: str, loops: str) -> str:
    return f"{kind} {loops}"


@dataclass(frozen=True)
class Choices:
    given: Mapping[str, Any] = field(default_factory=dict)
    offered: dict[str, list[int]] = field(default_factory=dict)  # the values that each can have, the default first

    def choose(self, kind: str, node: Node, default: int, allowed: Sequence[int]) -> int:
        name, values = choice_name(kind, loops_text(node)), list(dict.fromkeys([default, *allowed]))
        first, *others = self.offered.get(name, values)  # operations with the same loops share their choice
        self.offered[name] = [first, *(other for other in others if other in values)]
        value = self.given.get(name, default)
        if type(value) is not int or value not in values:
            listed = ", ".join(map(str, sorted(values)))
            raise InputError(f"the schedule of the {GRAPH}: `{name}` must be one of {listed}, not {json.dumps(value)}")
        return value

    def require_all_used(self) -> None:
        if unknown := sorted(self.given.keys() - self.offered.keys()):
            known = ", ".join(self.offered) or "none"
            raise InputError(f"the schedule of the {GRAPH} has no field `{unknown[0]}`; it has {known}")
