"""Refuse a file that would exhaust the stack, the memory or the user's patience, before any pass sees it."""

import math
from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.mlir.context import position
from stepwell.to_linalg.builder.op import MOST_BYTES, TOO_LARGE

MOST_BRACKETS = 500
MOST_NESTING = 100  # of regions and calls together
MOST_OPERATIONS = 2_000_000  # once every call is inlined


def check_limits(main: Any, callees: dict[str, Any], operations: Sequence[Any]) -> None:
    _Nesting(callees).body(main.operation, 0)
    makers = {result.type: op for op in reversed(operations) for result in op.results}
    for type, op in makers.items():
        if isinstance(type, ir.RankedTensorType):
            count = math.prod(size for size in type.shape if size >= 0)
            if count * max(getattr(type.element_type, "width", 64) // 8, 1) > MOST_BYTES:
                raise UnsupportedError(f"{position(op.location)}: `{op.name}` {TOO_LARGE}: {type}")


class _Nesting:
    def __init__(self, callees: dict[str, Any]) -> None:
        self._callees = callees
        self._measured: dict[str, tuple[int, int] | None] = {}

    def measure(self, op: Any, above: int) -> tuple[int, int]:
        """Return how many operations `op` expands to, and how deeply regions and calls nest inside it.

        `above` is the number of regions and calls that enclose it.
        """
        parts = []
        if above <= MOST_NESTING:
            if len(op.regions):
                parts.append(self.body(op, above + 1))
            if name := {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name):
                parts.append(self._call(op, op.attributes[name].value, above))
        count, below = 1 + sum(count for count, _ in parts), max((levels + 1 for _, levels in parts), default=0)
        if above + below > MOST_NESTING:
            raise _refusal(op, f"regions and calls are nested more than {MOST_NESTING} deep, which is the limit")
        return count, below

    def body(self, op: Any, above: int) -> tuple[int, int]:
        """Measure the operations in `op`'s regions. A function's body adds no level to the one that its call opens."""
        inner = (child.operation for region in op.regions for block in region.blocks for child in block.operations)
        parts = [self.measure(child, above) for child in inner]
        if (count := sum(count for count, _ in parts)) > MOST_OPERATIONS:
            raise _refusal(op, f"its calls expand to more than {MOST_OPERATIONS:,} operations, which is the limit")
        return count, max((levels for _, levels in parts), default=0)

    def _call(self, op: Any, name: str, above: int) -> tuple[int, int]:
        if name not in self._measured:
            self._measured[name] = None
            count, below = self.body(self._callees[name].operation, above + 1) if name in self._callees else (0, 0)
            self._measured[name] = count, below
        if (measured := self._measured[name]) is None:
            raise _refusal(op, f"@{name} calls itself, which is not supported")
        return measured


def _refusal(op: Any, what: str) -> UnsupportedError:
    return UnsupportedError(f"{position(op.location)}: {what}")
