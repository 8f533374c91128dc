"""Give each kernel that uses AMX a twin that does the same steps in vectors, and choose between them as it runs.

Linux ends a process that touches a tile before asking for the unit, and it may say no. Each kernel asks at its first
call, so a program needs nothing of its caller, be that Python or C, and also runs on a processor that has no AMX.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, functions, name_of
from stepwell.lowering.multipliers.contracts import MULTIPLIER
from stepwell.lowering.multipliers.multiplier import Multiplier, Tile
from stepwell.runtime.cpu.features import ARCH_PRCTL, REQUEST_STATE, TILE_DATA
from stepwell.targets.cpu.amx.memory import ROW_ELEMENTS, Rows, copied, in_buffer
from stepwell.targets.cpu.amx.multiplier import Amx
from stepwell.targets.cpu.calling_convention import POINTER, Linker

AMX, IN_VECTORS = "amx", "amx-in-vectors"  # the two multipliers' names
TWIN = "stepwell.twin"  # on a kernel that uses tiles: the name of the one that does not
_ANSWER, _ASK = "stepwell_tiles_answer", "stepwell_may_use_amx"
_UNASKED, _GRANTED, _REFUSED = range(3)
_SYSCALL = "!llvm.func<i64 (i64, ...)>"
_MONOTONIC = 2  # LLVM's weakest ordering of atomic accesses


@dataclass(frozen=True)
class AmxInVectors(Amx):
    """Its accumulators are buffers on the stack, to which the multiplier `in_vectors` adds."""

    in_vectors: Multiplier = field(kw_only=True)

    def _started(self, totals: Sequence[Value]) -> Value:
        return copied(totals).memref

    def _multiplied(self, totals: Tile, lefts: list[Rows], rights: list[Rows], height: int, words: int) -> Tile:
        for left, buffers in zip(lefts, totals):
            for right, buffer in zip(rights, buffers):
                self._add_products(in_buffer(buffer), left, right, height, words)
        return totals

    def _add_products(self, totals: Rows, left: Rows, right: Rows, height: int, words: int) -> None:
        bounds, before = [build.constant(n, "index") for n in (0, words, 1)], list(map(totals.load, range(height)))
        loop = build.operation("scf.for", [*bounds, *before], [total.type for total in before], 1)
        with build.block(loop.regions[0], [value.type for value in (bounds[0], *before)]) as (word, *sums):
            lhs = [build.value("memref.load", [left.memref, left.offset(row, word)], "i32") for row in range(height)]
            after = self.in_vectors.step([[total] for total in sums], lhs, [right.load(word)])
            build.operation("scf.yield", [total for (total,) in after])
        for row, total in enumerate(loop.results):
            totals.store(row, total)

    def _finished(self, tile: Value) -> list[Value]:
        return list(map(in_buffer(tile).load, range(tile.type.shape[0] // ROW_ELEMENTS)))


def add_twins(module: ir.Module) -> None:
    for func in filter(amx_contracts, kernels(module)):
        with ir.InsertionPoint(func):
            twin = func.operation.clone()
        twin.attributes["sym_name"] = func.attributes[TWIN] = ir.StringAttr.get(f"{name_of(func)}_in_vectors")
        for op in amx_contracts(twin):
            op.attributes[MULTIPLIER] = ir.StringAttr.get(IN_VECTORS)


def amx_contracts(func: Any) -> list[Any]:
    return [op for op in all_operations(func) if getattr(op.attributes.get(MULTIPLIER), "value", "") == AMX]


def choose_between_twins(module: ir.Module) -> None:
    """Put a function that calls one twin or the other in the place of each. Kernels must have their last interface."""
    by_name = {name_of(func): func for func in functions(module)}
    pairs = {
        name: (func, by_name[func.attributes[TWIN].value]) for name, func in by_name.items() if TWIN in func.attributes
    }
    for number, (name, twins) in enumerate(pairs.items()):
        twins[0].attributes["sym_name"] = ir.StringAttr.get(f"{name}_on_amx")
        for twin in twins:
            twin.attributes["llvm.linkage"] = build.parse_attribute("#llvm.linkage<internal>")
            twin.attributes["llvm.no_inline"] = ir.UnitAttr.get()  # LLVM configures the tiles as a function starts
        with ir.InsertionPoint(twins[0]), twins[0].location:
            if number == 0:
                _write_question()
            linker, types = Linker(module), twins[0].attributes["function_type"].value.inputs
            with build.block(build.function(name, types, []).regions[0], types) as arguments:
                branch = build.operation("scf.if", linker.call(_ASK, [], ["i1"]), [], 2)
                for region, twin in zip(branch.regions, twins):
                    with build.block(region):
                        linker.call(name_of(twin), arguments, [])
                        build.operation("scf.yield")
                build.operation("func.return")


def _write_question() -> None:
    """Write the function that asks Linux for the tiles, once, and remembers the answer for all the threads."""
    internal, word = build.parse_attribute("#llvm.linkage<internal>"), build.parse_type("i64")
    variable = {"global_type": ir.TypeAttr.get(word), "sym_name": _ANSWER, "linkage": internal, "value": _UNASKED}
    build.operation("llvm.mlir.global", [], [], 1, **variable)
    syscall = ir.TypeAttr.get(build.parse_type(_SYSCALL))
    build.operation("llvm.func", [], [], 1, sym_name="syscall", function_type=syscall)
    func = build.function(_ASK, [], [build.parse_type("i1")], **{"llvm.linkage": internal})
    atomic = {"ordering": _MONOTONIC, "alignment": 8}

    def number(value: int) -> Value:
        return build.constant(value, "i64")

    def equals(value: Value, other: int) -> Value:
        return build.value("arith.cmpi", [value, number(other)], "i1", predicate=0)

    with build.block(func.regions[0]):
        answer = build.value("llvm.mlir.addressof", [], POINTER, global_name=ir.FlatSymbolRefAttr.get(_ANSWER))
        branch = build.operation(
            "scf.if", [equals(build.value("llvm.load", [answer], word, **atomic), _UNASKED)], [], 2
        )
        with build.block(branch.regions[0]):
            status = build.value(
                "llvm.call",
                list(map(number, (ARCH_PRCTL, REQUEST_STATE, TILE_DATA))),
                word,
                callee=ir.FlatSymbolRefAttr.get("syscall"),
                var_callee_type=syscall,
                op_bundle_sizes=build.segments(),
                operandSegmentSizes=build.segments(3, 0),
            )
            outcome = build.value("arith.select", [equals(status, 0), number(_GRANTED), number(_REFUSED)], word)
            build.operation("llvm.store", [outcome, answer], **atomic)
            build.operation("scf.yield")
        build.operation("func.return", [equals(build.value("llvm.load", [answer], word, **atomic), _GRANTED)])
