"""Turn each `gpu.func` into an `llvm.func` on pointers and fixed-width indices, for the targets that LLVM compiles."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch_mlir import ir

from stepwell.codegen import llvm
from stepwell.ir.loops.expr import byte_width
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, run_passes
from stepwell.ir.stage import ModulePass, Pass
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.targets.cpu.calling_convention import advance
from stepwell.targets.gpu.outline import device_functions, device_module, move_body
from stepwell.targets.gpu.target import GpuTarget

GLOBAL, SHARED = "!llvm.ptr<1>", "!llvm.ptr<3>"  # the same address spaces for both vendors
Lowered: TypeAlias = Callable[[Any, list[Value]], Sequence[Value]]  # takes an operation, and its operands with pointers


def _load(op: Any, operands: list[Value]) -> Sequence[Value]:
    return [build.value("llvm.load", operands, op.result.type, alignment=_bytes(op.result.type))]


def _store(op: Any, operands: list[Value]) -> Sequence[Value]:
    build.operation("llvm.store", operands, alignment=_bytes(operands[0].type))
    return []


def _bytes(type: Any) -> int:
    return type.shape[0] * _bytes(type.element_type) if isinstance(type, ir.VectorType) else byte_width(str(type))


def plain(name: str, **attributes: Any) -> Lowered:
    """A lowering to one operation of the given name, which has the same operands and results."""
    return lambda op, operands: list(
        build.operation(name, operands, [r.type for r in op.results], **attributes).results
    )


def coordinate(name: str) -> Lowered:
    return lambda op, operands: [build.value("arith.index_cast", [build.value(name, [], "i32")], "index")]


_COMMON: dict[str, Lowered] = {
    **dict.fromkeys(("memref.load", "vector.load"), _load),
    **dict.fromkeys(("memref.store", "vector.store"), _store),
}


class LlvmGpuTarget(GpuTarget):
    listings = ("llvm-ir", "asm")
    processor: llvm.Processor
    lowerings: dict[str, Lowered]  # for the operations that each vendor lowers in its own way

    def kernel_attributes(self, kernel: Kernel) -> dict[str, Any]:
        raise NotImplementedError

    def device_passes(self) -> Sequence[Pass]:
        return [ModulePass(f"convert-gpu-to-{self.dialect}", self._convert)]

    def _convert(self, module: ir.Module) -> None:
        if not (device := device_module(module)):
            return
        llvm.set_data_layout(device, self.processor)
        with ir.InsertionPoint.at_block_begin(device.regions[0].blocks[0]):
            build.operation(
                "llvm.mlir.global",
                [],
                [],
                1,
                sym_name="shared_memory",
                global_type=ir.TypeAttr.get(build.parse_type("!llvm.array<0 x i8>")),
                linkage=build.parse_attribute("#llvm.linkage<external>"),
                addr_space=build.parse_attribute("3 : i32"),
                alignment=1024,  # as a swizzled tile needs
            )
        for func, kernel in device_functions(device):
            with ir.InsertionPoint(func), func.location:
                lowered = self._on_pointers(func, kernel)
                _retype_indices(lowered, "i64" if kernel.reach is None else "i32")

    def _on_pointers(self, func: Any, kernel: Kernel) -> Any:
        unit, operands = ir.UnitAttr.get(), argument_attributes(func)[kernel.symbols :]
        types = ["i64"] * kernel.symbols + [GLOBAL] * len(operands)
        marks: list[dict[str, Any]] = [{}] * kernel.symbols
        marks += [
            {"llvm.noalias": unit} | ({} if "stepwell.output" in operand_marks else {"llvm.readonly": unit})
            for operand_marks in operands
        ]
        signature = ir.TypeAttr.get(build.parse_type(f"!llvm.func<void ({', '.join(types)})>"))
        attributes = self.kernel_attributes(kernel) | {"arg_attrs": marks}
        new = build.operation("llvm.func", [], [], 1, sym_name=kernel.name, function_type=signature, **attributes)
        move_body(func, new, "llvm.return")
        body, pointers = new.regions[0].blocks[0], {}
        old = list(body.arguments)
        with ir.InsertionPoint.at_block_begin(body):
            for argument, type in zip(old, types):
                pointers[argument] = body.add_argument(build.parse_type(type), new.location)
                if type != GLOBAL:
                    argument.replace_all_uses_with(build.value("arith.index_cast", [pointers[argument]], "index"))
            shared = build.value(
                "llvm.mlir.addressof", [], SHARED, global_name=ir.FlatSymbolRefAttr.get("shared_memory")
            )
        lowerings, replaced = _COMMON | self.lowerings, []
        for op in all_operations(new):
            if op.name in lowerings:
                with ir.InsertionPoint(op), op.location:
                    for result, value in zip(op.results, lowerings[op.name](op, _addressed(op, pointers))):
                        result.replace_all_uses_with(value)
            elif op.name == "memref.view":
                with ir.InsertionPoint(op):
                    pointers[op.result] = advance(shared, op.operands[1], "i8")
            elif op.name != "gpu.dynamic_shared_memory":
                continue
            replaced.append(op)
        for op in reversed(replaced):
            op.erase()
        for number in reversed(range(len(old))):
            body.erase_argument(number)
        return new

    def optimized(self, module: ir.Module) -> Any:
        run_passes(module, "strip-debuginfo")
        device = device_module(module)
        return llvm.optimize(llvm.text_of(device) if device else "", self.processor, level=2)

    def listing(self, module: ir.Module, name: str) -> str:
        optimized = self.optimized(module)
        return str(optimized) if name == "llvm-ir" else llvm.assembly(optimized, self.processor)


def _addressed(op: Any, pointers: dict[Value, Value]) -> list[Value]:
    """An operation's operands, with a pointer for each buffer and the offset after it."""
    operands, addressed = iter(op.operands), []
    for operand in operands:
        is_buffer = isinstance(operand.type, ir.MemRefType)
        addressed.append(
            advance(pointers[operand], next(operands), str(operand.type.element_type)) if is_buffer else operand
        )
    return addressed


def _retype_indices(func: Any, integer: str) -> None:
    """Give every `index` in one function an integer type. Upstream can only give a whole module one width."""

    def retype(value: Value) -> bool:
        if is_index := "index" in (text := str(value.type)):
            value.set_type(build.parse_type(text.replace("index", integer)))
        return is_index

    operations = all_operations(func)
    for op in operations:
        for argument in (a for region in op.regions for block in region.blocks for a in block.arguments):
            retype(argument)
        if not [result for result in op.results if retype(result)]:
            continue
        if op.name == "arith.constant":
            op.attributes["value"] = ir.IntegerAttr.get(op.result.type, op.attributes["value"].value)
        elif op.name in ("arith.addi", "arith.muli"):  # so that a constant term can become part of an address
            op.attributes["overflowFlags"] = build.parse_attribute("#arith.overflow<nsw>")
    for op in operations:
        if op.name in ("arith.index_cast", "arith.index_castui", "vector.step"):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_without_index(op))
            op.erase()


def _without_index(op: Any) -> Value:
    type = op.result.type
    if op.name == "vector.step":
        lanes = build.parse_attribute(f"dense<{list(range(type.shape[0]))}> : {type}")
        return build.value("arith.constant", [], type, value=lanes)
    old, new = (getattr(t, "element_type", t).width for t in (op.operands[0].type, type))
    name = "arith.trunci" if new < old else "arith.extui" if op.name.endswith("ui") else "arith.extsi"
    return op.operands[0] if old == new else build.value(name, list(op.operands), type)
