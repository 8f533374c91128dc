"""Find the operations of the stages before `kernels` that ended up in each launch.

A source line cannot tell: every block of a network shares its lines, and a loop may call one layer many times. So each
operation's location is given a number, which the passes carry along as they fuse locations.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import functions


@dataclass(frozen=True)
class _Operation:
    number: int  # which it shares with the others that the same operator was converted to
    text: str
    parent: int | None  # the position of the operation whose region holds it
    arguments: list[int]  # the positions of those that make its operands which are not tensors


class Ancestry:
    """Numbers the operations of a module at one stage, and keeps their text."""

    def __init__(self, stage: str, module: ir.Module) -> None:
        self._stage = stage
        self._operations: list[_Operation] = []
        self._makers: dict[Any, int] = {}  # of each value that is not a tensor
        for func in functions(module):
            self._record(func, ir.AsmState(func, use_local_scope=True), None)
        self._makers.clear()  # the next pass may erase those values

    def _record(self, owner: Any, state: Any, parent: int | None) -> None:
        previous, number = None, 0
        for op in (op.operation for region in owner.regions for block in region for op in block):
            position = len(self._operations)
            # Conversion gives one location to all that it makes of an operator, and only some of those keep theirs.
            if self._stage == "input" or previous is None or op.location != previous:
                number = position
            previous = op.location
            op.print(state, file=(text := io.StringIO()))
            arguments = [self._makers[operand] for operand in op.operands if operand in self._makers]
            self._operations.append(_Operation(number, text.getvalue(), parent, arguments))
            self._makers.update((result, position) for result in op.results if not _is_tensor(result))
            op.location = ir.Location.fused([op.location], build.attribute({self._stage: number}))
            if not op.name.startswith(("linalg.", "tensor.")):
                self._record(op, state, position)

    def text_for(self, location: Any) -> str:
        """The operations that a later location stands for, with the constants and lists that they take."""
        numbers = set(self._numbers_in(location))
        shown = {position for position, op in enumerate(self._operations) if op.number in numbers}
        for position in reversed(range(len(self._operations))):
            if position in shown:
                shown.update(self._operations[position].arguments)
        operations = (self._operations[position] for position in sorted(shown))
        return "\n".join(op.text for op in operations if op.parent not in shown)

    def _numbers_in(self, location: Any) -> Iterator[int]:
        if isinstance(location, ir.FusedLoc):
            metadata = location.metadata and location.metadata.maybe_downcast()
            if isinstance(metadata, ir.DictAttr) and self._stage in metadata:
                yield metadata[self._stage].value
            for part in location.locations:
                yield from self._numbers_in(part)


def _is_tensor(value: Any) -> bool:
    return str(value.type).startswith(("tensor<", "memref<", "!torch.vtensor", "!torch.tensor"))
