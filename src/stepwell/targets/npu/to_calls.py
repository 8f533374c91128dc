"""Turn each `npu` operation into a call of the runtime, as `runtime/abi.py` lays it out."""

from collections.abc import Sequence
from typing import Any

from torch_mlir import ir

from stepwell.sdk.patterns import all_operations, kernels
from stepwell.sdk.schedules import build, expr, poly
from stepwell.sdk.targets import Linker, memref_at, store_words
from stepwell.targets.npu.dialect import element_of, integers, memory_of
from stepwell.targets.npu.runtime import abi


def lower_commands(module: ir.Module) -> None:
    linker = Linker(module)
    for func in kernels(module, "npu"):
        operations, body = [op for op in all_operations(func) if op.name.startswith("npu.")], func.regions[0].blocks[0]
        with ir.InsertionPoint.at_block_begin(body), func.location:
            buffers = [value for op in operations for value in op.operands if isinstance(value.type, ir.MemRefType)]
            commands = _Commands(linker, max((value.type.rank for value in buffers), default=0))
            for argument, marks in zip(body.arguments, func.attributes["arg_attrs"]):
                if isinstance(argument.type, ir.MemRefType):
                    commands.give("map", [argument], [int("stepwell.output" in marks)])
        for op in operations:
            with ir.InsertionPoint(op), op.location:
                commands.lower(op)
        for op in reversed(operations):
            op.erase()


class _Commands:
    def __init__(self, linker: Linker, rank: int) -> None:
        max_words = build.constant(3 * (4 + 2 * max(rank, 4)) + 7, "i64")  # a convolution has the most
        self._words = build.value("llvm.alloca", [max_words], "!llvm.ptr", elem_type=ir.TypeAttr.get(max_words.type))
        self._linker = linker

    def give(self, command: str, buffers: Sequence[Any], numbers: Sequence[Any]) -> Any:
        words = [*(word for buffer in buffers for word in _described(buffer)), *numbers]
        store_words(self._words, [build.constant(word, "i64") if isinstance(word, int) else word for word in words])
        return self._linker.call(abi.function(command), [self._words, build.constant(len(words), "i64")], ["i64"])[0]

    def lower(self, op: Any) -> None:
        command, attributes = op.name.removeprefix("npu."), op.attributes
        buffers, margins = list(op.operands)[: abi.COMMANDS[command]], list(op.operands)[abi.COMMANDS[command] :]
        if command == "alloc":
            type, memory = op.result.type, memory_of(op.result)
            size = poly.product(type.shape) * expr.byte_width(element_of(op.result))
            pointer = build.value("llvm.inttoptr", [self.give(command, [], [memory, size])], f"!llvm.ptr<{memory}>")
            op.result.replace_all_uses_with(memref_at(pointer, type, type.shape, build.Indices(lambda atom: None)))
        elif command == "conv2d":
            padding = [build.constant(size, "index") for size in integers(attributes["padding"])]
            padding = [build.value("arith.addi", pair, "index") for pair in zip(padding, margins)] or padding
            steps = integers([*attributes["stride"], *attributes["dilation"]])
            self.give(command, buffers, [*steps, *padding, attributes["fill"].value])
        elif "kind" in attributes:
            self.give(command, buffers, [abi.KINDS.index(attributes["kind"].value)])
        else:
            self.give(command, buffers, [attributes["tag"].value] if "tag" in attributes else [])


def _described(buffer: Any) -> list[Any]:
    element, memory, index = element_of(buffer), memory_of(buffer), build.parse_type("index")
    types = [build.parse_type(f"memref<{element}, {memory}>"), *[index] * (1 + 2 * buffer.type.rank)]
    base, offset, *layout = build.operation("memref.extract_strided_metadata", [buffer], types).results
    start = build.value("memref.extract_aligned_pointer_as_index", [base], index)
    skipped = build.value("arith.muli", [offset, build.constant(expr.byte_width(element), "index")], index)
    address = build.value("arith.addi", [start, skipped], index)
    return [memory, list(abi.TYPES).index(element), address, buffer.type.rank, *layout]
