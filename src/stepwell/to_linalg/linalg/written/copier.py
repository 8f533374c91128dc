"""Copy operations of `main` into another function."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.written.kernels import producer_of
from stepwell.to_linalg.linalg.written.partition import captured_by


class Copier:
    """Copies go to the current insertion point. A cheap operation is copied when its result is first asked for."""

    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}  # what stands for each value of the original

    def value(self, original: Value) -> Value:
        if original not in self.values:
            self.copy(producer_of(original))
        return self.values[original]

    def copy(self, op: Any) -> Any:
        """Copy an operation, after the cheap ones that it reads, and return the copy."""
        replacements = {value: self.value(value) for value in captured_by(op)}
        copy = op.clone(ip=ir.InsertionPoint.current)
        for part in all_operations(copy):
            for number, operand in enumerate(part.operands):
                if operand in replacements:
                    part.operands[number] = replacements[operand]
        self.define(op.results, copy.results)
        return copy

    def define(self, originals: Sequence[Value], values: Sequence[Value]) -> None:
        self.values.update(zip(originals, values))
