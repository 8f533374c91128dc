"""The host function of a program for the CPU, which in a loop does small things without calling the runtime.

An iteration may be ten kernels of a few instructions each, and a call of the runtime takes longer than all of those.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.function import IF, IN_PLACE, WHILE
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, is_within
from stepwell.runtime.cpu import abi
from stepwell.targets.cpu.calling_convention import POINTER, Host, load_word


class CpuHost(Host):
    def _start(self, op: Any, symbols: list[Value], number: Value) -> None:
        """Launch a kernel. In a loop, one that has a single piece is called directly, so that LLVM can inline it."""
        kernel, launch = op.attributes["kernel"].value, functools.partial(super()._start, op, symbols, number)
        if not is_within(op, WHILE):
            launch()
            return
        (tiles,) = self._linker.call(f"{kernel}_tiles", symbols, ["index"])
        first, last = (build.constant(tile, "index") for tile in (0, 1))
        is_direct = _both(_equal(tiles, last), _both(self._is_zero(abi.STATUS), self._is_zero(abi.TIMES)))
        arguments = [self._words, first, last, load_word(self._frame, abi.SCRATCH, POINTER)]
        _branch(is_direct, lambda: self._linker.call(kernel, arguments, []), launch)

    def _copy(self, op: Any) -> None:
        if IN_PLACE in op.attributes or not is_within(op, WHILE):
            super()._copy(op)
            return
        size, source, destination = op.operands
        operands = [self._address(destination), self._address(source), build.value("arith.index_cast", [size], "i64")]
        _branch(self._is_zero(abi.STATUS), lambda: build.operation("llvm.intr.memcpy", operands, isVolatile=False))

    def _test(self, op: Any) -> Value:
        """Read the condition of a loop or a branch.

        A loop asks the runtime, which may interrupt the call. A branch must not, since an input may be half written.
        """
        if all(use.owner.name != IF for use in op.result.uses):
            return super()._test(op)
        return _both(self._is_zero(abi.STATUS), build.value("arith.trunci", [self._flag(op)], "i1"))

    def _address(self, buffer: Value) -> Value:
        is_arena = self._slots.get(buffer) == (False, abi.ARENA)
        return self._arena if is_arena and self._has_loop else super()._address(buffer)

    @functools.cached_property
    def _has_loop(self) -> bool:
        return any(op.name == WHILE for op in all_operations(self._func))

    @functools.cached_property
    def _arena(self) -> Value:
        """The arena's address. Loading it only once lets LLVM tell the tensors apart, and keep values in registers."""
        with ir.InsertionPoint.at_block_begin(self._body):
            return load_word(self._frame, abi.ARENA, POINTER)

    def _is_zero(self, slot: int) -> Value:
        return _equal(load_word(self._frame, slot, "i64"), build.constant(0, "i64"))


def _equal(a: Value, b: Value) -> Value:
    return build.value("arith.cmpi", [a, b], "i1", predicate=0)


def _both(a: Value, b: Value) -> Value:
    return build.value("arith.andi", [a, b], "i1")


def _branch(condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> None:
    for region, emit in zip(build.operation(IF, [condition], [], 2).regions, (then, otherwise)):
        with build.block(region):
            emit()
            build.operation("scf.yield")
