"""Write the kernels again as the entry points of a `spirv.module`, lane by lane. Only `scf` is left to upstream.

Upstream's conversion silently narrows the types that a device may lack, and does not wrap the small ones around.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import expr
from stepwell.ir.loops.expr import Apply, Expr
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value, parse_attribute
from stepwell.ir.mlir.context import all_operations, run_passes
from stepwell.lowering.emit.math_functions import shifted
from stepwell.lowering.emit.vectorizer import placeholder
from stepwell.runtime.arrays import numpy_dtype
from stepwell.runtime.formula import evaluate
from stepwell.runtime.gpu import shaders
from stepwell.runtime.gpu.kernel import Kernel
from stepwell.targets.gpu.outline import device_functions, device_module, set_kernels
from stepwell.targets.gpu.vulkan.instructions import Instructions
from stepwell.targets.gpu.vulkan.memory import Words
from stepwell.targets.gpu.vulkan.primitives import held_type, pinned, resized, spelled

_STORAGE = "!spirv.ptr<!spirv.struct<(!spirv.rtarray<i32, stride=4> [0]), Block>, StorageBuffer>"
_PARAMETERS = f"!spirv.array<{shaders.PARAMETER_WORDS // 4} x vector<4xi32>, stride=16>"
_UNIFORM = f"!spirv.ptr<!spirv.struct<({_PARAMETERS} [0]), Block>, Uniform>"
_COORDINATES = {"gpu.thread_id": "LocalInvocationId", "gpu.block_id": "WorkgroupId"}
_CAPABILITIES = {"i64": "Int64", "f64": "Float64"}


def convert_to_spirv(module: ir.Module) -> None:
    run_passes(module, "gpu.module(arith-expand)")
    if not (device := device_module(module)):
        return
    with ir.InsertionPoint(device.regions[0].blocks[0]):
        addressing, memory = (
            parse_attribute("#spirv.addressing_model<Logical>"),
            parse_attribute("#spirv.memory_model<GLSL450>"),
        )
        shader = build.operation("spirv.module", [], [], 1, addressing_model=addressing, memory_model=memory)
    with build.block(shader.regions[0]):
        funcs = device_functions(device)
        variables = _declare(max(kernel.shared_bytes for _, kernel in funcs))
        kernels = [_entry_point(func, kernel, variables) for func, kernel in funcs]
    set_kernels(device, kernels)
    capabilities = ["Shader", *sorted({_CAPABILITIES[type] for kernel in kernels for type in kernel.wide_types})]
    needs = f"#spirv.vce<v1.3, [{', '.join(capabilities)}], []>"
    shader.attributes["vce_triple"] = parse_attribute(needs)
    device.attributes["spirv.target_env"] = parse_attribute(f"#spirv.target_env<{needs}, #spirv.resource_limits<>>")
    device.attributes["targets"] = build.attribute([device.attributes["spirv.target_env"]])
    # Not a pass of its own: until this has run, the module does not verify, and so could not be dumped.
    run_passes(module, "gpu.module(convert-scf-to-spirv)")


def _declare(shared_bytes: int) -> dict[str, str]:
    """Declare the module's global variables, and return the type of each by name."""
    bound = {"parameters": _UNIFORM, "status": _STORAGE} | {f"buffer_{n}": _STORAGE for n in range(shaders.BUFFERS)}
    marks: dict[str, dict[str, Any]] = {
        name: {"descriptor_set": parse_attribute("0 : i32"), "binding": parse_attribute(f"{number} : i32")}
        for number, name in enumerate(bound)
    }
    marks |= {name: {"built_in": name} for name in _COORDINATES.values()}
    types = bound | dict.fromkeys(_COORDINATES.values(), "!spirv.ptr<vector<3xi32>, Input>")
    types["shared"] = f"!spirv.ptr<!spirv.array<{max(1, -(-shared_bytes // 4))} x i32>, Workgroup>"
    for name, type in types.items():
        pointer = ir.TypeAttr.get(build.parse_type(type))
        build.operation("spirv.GlobalVariable", sym_name=name, type=pointer, **marks.get(name, {}))
    return types


def _bindings(kernel: Kernel) -> list[int]:
    """The binding of each of a kernel's operands. If there are too many, the smallest share the last binding."""
    sizes = [evaluate(size, [1000] * kernel.symbols) for size in kernel.operand_bytes]
    largest = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    return [min(largest.index(number), shaders.BUFFERS - 1) for number in range(len(sizes))]


def _entry_point(old: Any, kernel: Kernel, variables: dict[str, str]) -> Kernel:
    if shaders.OPERANDS + len(kernel.operand_bytes) + 2 * kernel.symbols > shaders.PARAMETER_WORDS:
        raise UnsupportedError(f"kernel {kernel.name} has too many operands for the target `vulkan`")
    kernel, name = replace(kernel, bindings=_bindings(kernel)), ir.FlatSymbolRefAttr.get(kernel.name)
    with old.location:
        signature, control = (
            ir.TypeAttr.get(ir.FunctionType.get([], [])),
            parse_attribute("#spirv.function_control<None>"),
        )
        func = build.operation(
            "spirv.func", [], [], 1, sym_name=kernel.name, function_type=signature, function_control=control
        )
        with build.block(func.regions[0]):
            _Translator(kernel, variables, func.regions[0].blocks[0]).function(old)
        model, mode = (
            parse_attribute("#spirv.execution_model<GLCompute>"),
            parse_attribute("#spirv.execution_mode<LocalSize>"),
        )
        inputs = [ir.FlatSymbolRefAttr.get(name) for name in _COORDINATES.values()]
        build.operation("spirv.EntryPoint", execution_model=model, fn=name, interface=inputs)
        size = [parse_attribute(f"{count} : i32") for count in (kernel.threads, 1, 1)]
        build.operation("spirv.ExecutionMode", fn=name, execution_mode=mode, values=size)
    old.erase()
    types = {str(result.type).removeprefix("s") for op in all_operations(func) for result in op.results}
    return replace(kernel, wide_types=sorted(types & _CAPABILITIES.keys()))


class _Translator:
    """Writes one kernel as SPIR-V. It holds each of the kernel's values as an expression for each lane."""

    def __init__(self, kernel: Kernel, variables: dict[str, str], entry: Any) -> None:
        self._kernel, self._emit = kernel, Instructions(entry)
        self._index = "i64" if kernel.reach is None else "i32"
        self._lanes: dict[Value, list[Expr]] = {}
        self._buffers: dict[Value, Words] = {}
        self._variables = variables
        self._two = self._parameter(shaders.TWO)
        self._zero = self._emit.leaf(self._emit(self._two ^ 2))

    def _address(self, name: str) -> Value:
        return build.value("spirv.mlir.addressof", [], self._variables[name], variable=ir.FlatSymbolRefAttr.get(name))

    def _word(self, variable: str, path: Sequence[int], space: str) -> Expr:
        indices = [self._emit(expr.const(position, "i32")) for position in path]
        pointer = build.value("spirv.AccessChain", [self._address(variable), *indices], f"!spirv.ptr<i32, {space}>")
        return self._emit.leaf(build.value("spirv.Load", [pointer], "i32"))

    def _parameter(self, number: int) -> Expr:
        return self._word("parameters", (0, *divmod(number, 4)), "Uniform")

    def function(self, func: Any) -> None:
        body, kernel = func.regions[0].blocks[0], self._kernel
        arguments = list(body.arguments)
        for number, (argument, binding) in enumerate(zip(arguments[kernel.symbols :], kernel.bindings)):
            first, type = self._parameter(shaders.OPERANDS + number), str(argument.type.element_type)
            self._buffers[argument] = Words(self._address(f"buffer_{binding}"), False, first, type)
        for number, argument in enumerate(arguments[: kernel.symbols]):
            at = shaders.OPERANDS + len(kernel.bindings) + 2 * number
            symbol = resized(self._parameter(at), self._index, is_signed=False)
            if self._index == "i64":
                symbol |= shifted("shli", resized(self._parameter(at + 1), "i64"), 32)
            self._lanes[argument] = [symbol]
        self._block(body)
        if any(op.name == "scf.for" for op in all_operations(func)):
            self._report_cut_loops()
        build.operation("spirv.Return")

    def _report_cut_loops(self) -> None:
        """Emit a loop that counts to two, and set the status word if it is cut short.

        Mesa's software driver ends every loop at once when a thread has made 65,535 turns.
        """
        zero, one, two = expr.const(0, "i32"), expr.const(1, "i32"), self._two
        loop = build.operation("scf.for", list(map(self._emit, (zero, two, one, zero))), [build.parse_type("i32")], 1)
        with build.block(loop.regions[0], [loop.result.type] * 2) as (counter, so_far):
            emit = self._emit.child()
            build.operation("scf.yield", [emit(emit.leaf(so_far) * two + emit.leaf(counter))])
        branch = build.operation("scf.if", [self._emit(expr.compare("ne", self._emit.leaf(loop.result), 1))], [], 2)
        with build.block(branch.regions[0]):
            Words(self._address("status"), False, zero, "i32").store(self._emit.child(), zero, [one])
            build.operation("scf.yield")

    def _element(self, type: Any) -> str:
        return str(getattr(type, "element_type", type)).replace("index", self._index)

    def _flat(self, values: Sequence[Value]) -> list[Value]:
        return [self._emit(lane) for value in values for lane in self._lanes[value]]

    def _types(self, values: Sequence[Value]) -> list[Any]:
        return [build.parse_type(held_type(self._element(v.type))) for v in values for _ in range(_width(v))]

    def _define(self, values: Sequence[Value], flat: Sequence[Value]) -> None:
        lanes = iter(flat)
        self._lanes.update((v, [self._emit.leaf(next(lanes)) for _ in range(_width(v))]) for v in values)

    def _block(self, block: Any) -> None:
        for op in (view.operation for view in block.operations):
            if op.name in ("scf.for", "scf.if"):
                self._control(op)
            elif op.name == "scf.yield":
                build.operation(op.name, self._flat(op.operands))
            elif op.name in ("memref.store", "vector.store"):
                value, buffer, index = op.operands
                self._buffers[buffer].store(self._emit, self._lanes[index][0], self._lanes[value])
            elif op.name == "memref.view":
                first = expr.const(op.operands[1].owner.attributes["value"].value // 4, "i32")
                self._buffers[op.result] = Words(self._address("shared"), True, first, self._element(op.result.type))
            elif op.name == "gpu.barrier":
                scope, order = (
                    parse_attribute("#spirv.scope<Workgroup>"),
                    parse_attribute("#spirv.memory_semantics<AcquireRelease|WorkgroupMemory>"),
                )
                build.operation(
                    "spirv.ControlBarrier", execution_scope=scope, memory_scope=scope, memory_semantics=order
                )
            elif op.name not in ("gpu.dynamic_shared_memory", "gpu.return"):
                self._lanes[op.result] = self._value(op)
                for lane in self._lanes[op.result]:
                    self._emit(lane)

    def _control(self, op: Any) -> None:
        new, outer = (
            build.operation(op.name, self._flat(op.operands), self._types(op.results), len(op.regions)),
            self._emit,
        )
        for source, region in zip(op.regions, new.regions):
            for block in source.blocks:
                with build.block(region, self._types(block.arguments)) as arguments:
                    self._emit = outer.child()
                    self._define(block.arguments, arguments)
                    self._block(block)
        self._emit = outer
        self._define(op.results, new.results)

    def _value(self, op: Any) -> list[Expr]:
        type, width = self._element(op.result.type), _width(op.result)
        if op.name in ("memref.load", "vector.load"):
            return self._buffers[op.operands[0]].load(self._emit, self._lanes[op.operands[1]][0], width)
        if op.name in _COORDINATES:
            position = self._word(_COORDINATES[op.name], [0], "Input")
            position = position + self._parameter(shaders.FIRST_BLOCK) if op.name == "gpu.block_id" else position
            return [resized(position, type, is_signed=False)]
        if op.name == "arith.constant":
            attribute = op.attributes["value"]
            return [_constant((attribute.get_splat_value() if width > 1 else attribute).value, type)] * width
        operands = [self._lanes[operand] for operand in op.operands]
        if op.name == "vector.step":
            return [expr.const(lane, type) for lane in range(width)]
        if op.name == "vector.extract":
            return [operands[0][op.attributes["static_position"][0]]]
        if op.name in ("vector.from_elements", "vector.broadcast"):
            return [lanes[0] for lanes in operands] * (width // len(operands))
        attributes = (("predicate", str(op.attributes["predicate"])),) if "predicate" in op.attributes else ()
        part = Apply(op.name, type, tuple(placeholder(self._element(o.type)) for o in op.operands), attributes)
        results = (spelled(part, [lanes[lane % len(lanes)] for lanes in operands]) for lane in range(width))
        return [pinned(result, self._zero) for result in results]


def _width(value: Value) -> int:
    return value.type.shape[0] if isinstance(value.type, ir.VectorType) else 1


def _constant(number: float, type: str) -> Expr:
    if type in ("f16", "bf16"):
        number = int(np.array(number, numpy_dtype("float16" if type == "f16" else "bfloat16")).view(np.int16))
    return expr.const(number, held_type(type))
