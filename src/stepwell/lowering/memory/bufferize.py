"""Bufferize kernels, so that each updates its outputs in place and allocates nothing."""

from typing import Any

from torch_mlir import ir

from stepwell.errors import CompileError, UnsupportedError
from stepwell.ir.loops import expr, poly
from stepwell.ir.loops.function import AS_WRITTEN
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.rewriting import kernels
from stepwell.ir.loops.sizes import Sizes, argument_attributes, output_arguments
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import all_operations, describe, name_of, run_passes
from stepwell.ir.stage import ModulePass, upstream
from stepwell.ir.written.kernels import written_kernels
from stepwell.lowering.emit.code import PREFETCH
from stepwell.lowering.emit.kernel import write_query
from stepwell.lowering.memory.arena import aligned
from stepwell.lowering.written.scratch import most_bytes, write_outputs_in_place

_OPTIONS = ("bufferize-function-boundaries", "function-boundary-type-conversion=identity-layout-map")


def one_shot(module: ir.Module, *options: str) -> str:
    """The pass that bufferizes a module, as a pipeline names it, with some more options."""
    for_written = ["allow-return-allocs-from-loops"] if written_kernels(module) else []
    return f"one-shot-bufferize{{{' '.join([*_OPTIONS, *for_written, *options])}}}"


def _bufferize(module: ir.Module) -> None:
    try:
        run_passes(module, one_shot(module))
    except CompileError as error:
        if not written_kernels(module):
            raise
        raise UnsupportedError(f"upstream cannot bufferize this: {describe(error.__context__)}") from None


def _take_scratch(module: ir.Module) -> None:
    for func in kernels(module):
        with func.location:
            if AS_WRITTEN in func.attributes:
                write_outputs_in_place(func)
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


BUFFERIZE = ModulePass("one-shot-bufferize", _bufferize)
FINISH_BUFFERS = (
    upstream("canonicalize"),
    ModulePass("take-scratch", _take_scratch),
    upstream("convert-linalg-to-loops"),
)


def _spell_out_copy(op: Any) -> None:
    """Replace a `memref.copy` by linalg, since a strided one would call a library that is not there."""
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
    end = body.operations[len(body.operations) - 1]
    if list(end.operands) != output_arguments(func):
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
        if AS_WRITTEN in func.attributes:
            size = most_bytes(func, op)
        else:
            size = poly.product(sizes.mixed(type.shape, op.operands)) * expr.byte_width(str(type.element_type))
        with ir.InsertionPoint(op):
            offset = build.Indices(lambda atom: body.arguments[atom.number])(used)
            op.result.replace_all_uses_with(_view(scratch, offset, op))
        used += aligned(size)
        op.erase()
    with ir.InsertionPoint(func):
        write_query(f"{name_of(func)}_scratch", sizes.symbols, [used])


def _view(scratch: Any, offset: Any, allocation: Any) -> Any:
    """The part of the scratch that takes an allocation's place. A CPU has one memory, whatever space the type names."""
    type = allocation.result.type
    view = build.value(
        "memref.view", [scratch, offset, *allocation.operands], ir.MemRefType.get(type.shape, type.element_type)
    )
    return view if view.type == type else build.value("memref.memory_space_cast", [view], type)
