"""Let a call that stopped at a measurement inside a branch or a loop find its way back there.

A call resumes by running the host function again, and skipping all up to the measurement. Every condition is false
while it skips, so those on the way to that measurement are made true, until the call has passed it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.function import IF, MEASURE, WHILE
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, is_within


class Resumption:
    def __init__(self, body: Any, stops: Mapping[Any, int], status: Callable[[], Value]) -> None:
        """`stops` numbers the checks and measurements in a host function's `body`, and `status` loads the frame's."""
        self._inner = {
            op: number
            for op, number in stops.items()
            if op.name == MEASURE and (is_within(op, IF) or is_within(op, WHILE))
        }
        if self._inner:
            with ir.InsertionPoint.at_block_begin(body):
                word = ir.TypeAttr.get(build.parse_type("i64"))
                self._goal = build.value("llvm.alloca", [build.constant(1, "i64")], "!llvm.ptr", elem_type=word)
                build.operation("llvm.store", [status(), self._goal])

    def condition(self, test: Any, holds: Value) -> Value:
        """The condition of a branch or a loop: that its test `holds`, or that the call is to resume inside it."""
        if not self._inner:
            return holds
        (user,) = (use.owner.operation for use in test.result.uses)
        entered = user.regions[0] if user.name == IF else user.parent.regions[1]
        inside = (op for child in entered.blocks[0].operations for op in all_operations(child))
        for number in {self._inner[op] for op in inside if op in self._inner}:
            holds = build.value("arith.ori", [holds, self._is_goal(number)], "i1")
        return holds

    def passed(self, measurement: Any) -> None:
        """After a measurement, forget it as the goal, so that a later iteration of a loop can stop there again."""
        if measurement in self._inner:
            choices = [self._is_goal(self._inner[measurement]), build.constant(0, "i64"), self._load_goal()]
            build.operation("llvm.store", [build.value("arith.select", choices, "i64"), self._goal])

    def _load_goal(self) -> Value:
        return build.value("llvm.load", [self._goal], "i64")

    def _is_goal(self, number: int) -> Value:
        return build.value("arith.cmpi", [self._load_goal(), build.constant(number, "i64")], "i1", predicate=0)
