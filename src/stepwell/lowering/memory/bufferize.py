"""Bufferize kernels, so that each updates its outputs in place and allocates nothing."""

from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.loops.sizes import Sizes, argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations
from stepwell.ir.stage import ModulePass, upstream
from stepwell.lowering.emit.code import PREFETCH
from stepwell.lowering.emit.kernel import write_query
from stepwell.lowering.memory.arena import aligned

ONE_SHOT = "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}"


def _take_scratch(module: ir.Module) -> None:
    for func in kernels(module):
        with func.location:
            allocations = []
            for op in all_operations(func):
                if op.name == "memref.copy":
                    _spell_out_copy(op)
                elif op.name == PREFETCH:
                    _bind_prefetch(op, func)
                elif op.name == "memref.alloc":
                    allocations.append(op)
            _drop_results(func)
            _allocate_from_scratch(func, allocations)


BUFFERIZE = upstream(ONE_SHOT)
FINISH_BUFFERS = (
    upstream("canonicalize"),
    ModulePass("take-scratch", _take_scratch),
    upstream("convert-linalg-to-loops"),
)


def _spell_out_copy(op: Any) -> None:
    """A strided `memref.copy` would become a call to a library that is not there."""
    type = op.operands[0].type
    with ir.InsertionPoint(op):
        source, destination = ((buffer, poly.counters(type.rank)) for buffer in op.operands)
        copy = build.generic([source], [destination], type.rank)
        with build.block(copy.regions[0], [type.element_type] * 2) as (value, _):
            build.operation("linalg.yield", [value])
    op.erase()


def _bind_prefetch(op: Any, func: Any) -> None:
    buffer = func.regions[0].blocks[0].arguments[op.attributes["argument"].value]
    locality = build.parse_attribute(f"{4 - op.attributes['level'].value} : i32")
    with ir.InsertionPoint(op):
        build.operation(
            "memref.prefetch", [buffer, *op.operands], isWrite=False, localityHint=locality, isDataCache=True
        )
    op.erase()


def _drop_results(func: Any) -> None:
    body = func.regions[0].blocks[0]
    outputs = [
        argument for argument, marks in zip(body.arguments, argument_attributes(func)) if "stepwell.output" in marks
    ]
    end = body.operations[len(body.operations) - 1]
    if list(end.operands) != outputs:
        raise CompileError(f"kernel {func.attributes['sym_name']} does not write its outputs in place")
    with ir.InsertionPoint(end):
        build.operation("func.return")
    end.erase()


def _allocate_from_scratch(func: Any, allocations: list[Any]) -> None:
    body, sizes = func.regions[0].blocks[0], Sizes(func)
    marks = [*argument_attributes(func), {"stepwell.scratch": ir.UnitAttr.get()}]
    scratch = body.add_argument(build.parse_type("memref<?xi8>"), func.location)
    func.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get([argument.type for argument in body.arguments], [])
    )
    func.attributes["arg_attrs"] = build.attribute(marks)
    used: Size = 0
    for op in allocations:
        type = op.result.type
        with ir.InsertionPoint(op):
            offset = build.Indices(lambda atom: body.arguments[atom.number])(used)
            op.result.replace_all_uses_with(build.value("memref.view", [scratch, offset, *op.operands], type))
        used += aligned(poly.product(sizes.mixed(type.shape, op.operands)) * expr.byte_width(str(type.element_type)))
        op.erase()
    with ir.InsertionPoint(func):
        write_query(f"{func.attributes['sym_name'].value}_scratch", sizes.symbols, [used])
