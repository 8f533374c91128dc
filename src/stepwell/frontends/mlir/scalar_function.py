"""Make a program of a hand-written `llvm.func` on scalars, by giving it the callers that stage `buffers` has."""

from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.function import LAUNCH
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import name_of, position, without_folders
from stepwell.ir.mlir.marks import DESCRIPTION, STAGE
from stepwell.runtime.artifact import Entry, Launch
from stepwell.runtime.description import Description
from stepwell.runtime.signature import Signature, TensorSpec
from stepwell.to_linalg.builder import dtypes

_KERNEL, _CALLEE = "stepwell_scalar", "stepwell_callee"


def wrap_scalar_function(module: ir.Module, func: Any) -> None:
    inputs = [str(argument.type) for argument in func.regions[0].blocks[0].arguments]
    ends = [op for block in func.regions[0].blocks for op in block.operations if op.operation.name == "llvm.return"]
    results = [str(value.type) for value in ends[0].operands] if ends else []
    if len(results) != 1 or not all(type in dtypes.SPELLINGS for type in inputs + results):
        raise UnsupportedError(f"{position(func.location)}: an `llvm.func` must take numbers and return one")
    name = name_of(func)
    ir.SymbolTable.replace_all_symbol_uses(name, _CALLEE, module.operation)
    ir.SymbolTable.set_symbol_name(func, _CALLEE)
    with ir.InsertionPoint(module.body), func.location:
        _write_callers(inputs, *results)

    def specs(kind: str, types: list[str]) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(f"{kind}_{number}", dtypes.NAMES[type], ()) for number, type in enumerate(types))

    launch = Launch(name, "1", without_folders(position(func.location)))
    entry = Entry((), (0,) * len(inputs), (0,), (8,), (), 0, (launch,), ())
    description = Description(entry, None, Signature.flat(specs("input", inputs), specs("output", results)), ())
    module.operation.attributes[DESCRIPTION] = build.attribute(description.to_text())
    module.operation.attributes[STAGE] = build.attribute("buffers")


def _write_callers(inputs: list[str], result: str) -> None:
    unit, index = ir.UnitAttr.get(), build.parse_type("index")
    buffers = [build.parse_type(f"memref<{type}>") for type in (*inputs, result, "?xi8")]
    marks: list[dict[str, Any]] = [*({} for _ in inputs), {"stepwell.output": unit}]

    main = build.function("main", buffers, [], arg_attrs=[*marks, {"stepwell.arena": unit}])
    with build.block(main.regions[0], buffers) as arguments:
        build.operation(LAUNCH, arguments[:-1], kernel=ir.FlatSymbolRefAttr.get(_KERNEL))
        build.operation("func.return")

    attributes = {"stepwell.kernel": unit, "arg_attrs": [*marks, {"stepwell.scratch": unit}]}
    with build.block(build.function(_KERNEL, buffers, [], **attributes).regions[0], buffers) as (*given, output, _):
        value = build.value(
            "llvm.call",
            [build.value("memref.load", [buffer], type) for buffer, type in zip(given, inputs)],
            result,
            callee=ir.FlatSymbolRefAttr.get(_CALLEE),
            operandSegmentSizes=build.segments(len(inputs), 0),
            op_bundle_sizes=build.segments(),
        )
        build.operation("memref.store", [value, output])
        build.operation("func.return")

    for name, answer in (("main_sizes", 0), (f"{_KERNEL}_tiles", 1), (f"{_KERNEL}_scratch", 0)):
        with build.block(build.function(name, [], [index]).regions[0]):
            build.operation("func.return", [build.constant(answer, "index")])
