"""Rewrite `main` as a function on tensors, which calls kernels for whatever runs as written.

func @main(%a: memref, %c: memref) {          func @main(%a: tensor, %c: tensor) -> tensor {
  linalg.fill outs(%c)                          %0 = linalg.fill outs(%c)
  affine.for ... { store(load %a), %c }         %1 = written.call @written_0(%0, %a) {in_place = 1}
}                                               return %1 }

A whole buffer becomes a variable that holds a tensor. The last value of an argument that was written is one more
result, which the runtime puts back in the caller's array. `launch.py` lowers the calls.
"""

from typing import Any

from torch_mlir import ir

from stepwell.errors import UnsupportedError
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import BY_REFERENCE, IN_PLACE, UPDATES
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, position
from stepwell.ir.written.kernels import NAME_PREFIX, body_of, is_memref, operations_in, unsupported
from stepwell.ir.written.operands import output_numbers, segments
from stepwell.ir.written.scripts import apply_patterns
from stepwell.to_linalg.linalg.lowering import dtype_of
from stepwell.to_linalg.linalg.written.copier import Copier
from stepwell.to_linalg.linalg.written.huge_vectors import undo_huge_vectors
from stepwell.to_linalg.linalg.written.inline_calls import inline_calls
from stepwell.to_linalg.linalg.written.kernel import write_kernel
from stepwell.to_linalg.linalg.written.memrefs import as_tensor_type, is_written
from stepwell.to_linalg.linalg.written.partition import Step, partition

CALL_WRITTEN = "written.call"  # a placeholder that the conversion replaces at once, so no stage ever holds it
BY_VALUE = "stepwell.by_value"  # on an argument that was a tensor until a script bufferized it
_TO_CONTRACTIONS = ("vector.transfer_permutation_patterns", "vector.reduction_to_contract")


def outline_written(module: ir.Module, main: Any) -> None:
    _check_signature(main)
    inline_calls(module, main)
    # Canonicalization comes last: it would fold a cast into a `vector.mask`, which is not valid, and hide a product.
    apply_patterns(main, ["vector.lower_masked_transfers"], _TO_CONTRACTIONS)
    undo_huge_vectors(main)
    apply_patterns(main, ["canonicalization"])
    _tidy(main)
    steps, old = partition(main), list(body_of(main).arguments)
    types = [as_tensor_type(argument.type) for argument in old]
    with ir.InsertionPoint(main), main.location:
        new = build.function("main", types, [])
        with build.block(new.regions[0], types) as arguments:
            host = _Host(module, {value for step in steps for value in step.needs})
            host.define(old, arguments)
            for step in steps[:-1]:
                with step.operations[0].location:
                    host.call(step) if step.is_written else host.copy(step.operations[0])
            results = [host.value(value) for value in steps[-1].operations[0].operands]
            marks = argument_attributes(main)
            updated = [
                n for n, value in enumerate(old) if host.values[value] != arguments[n] and BY_VALUE not in marks[n]
            ]
            end = build.operation("func.return", [*results, *(host.values[old[number]] for number in updated)])
    attributes = {name: main.attributes[name] for name in main.attributes}
    attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, [value.type for value in end.operands]))
    if updated:
        attributes[UPDATES], attributes[BY_REFERENCE] = list(enumerate(updated, len(results))), ir.UnitAttr.get()
        attributes["res_attrs"] = [*attributes.get("res_attrs", [{}] * len(results)), *[{}] * len(updated)]
    for name, value in attributes.items():
        new.attributes[name] = build.attribute(value)
    main.erase()


def _check_signature(main: Any) -> None:
    signature = main.attributes["function_type"].value
    for type in (*signature.inputs, *signature.results):
        if dtype_of(as_tensor_type(type)) is None:
            raise UnsupportedError(
                f"{position(main.location)}: an input or a result has the type {type}, which is not supported: "
                "it must be a number, or a ranked tensor or memref of numbers"
            )
    for type in signature.inputs:
        if isinstance(type, ir.MemRefType) and not _may_be_row_major(type):
            raise UnsupportedError(
                f"{position(main.location)}: an input has the type {type}, but arrays are passed in row-major order: "
                "take a plain memref, and make a view of it"
            )


def _may_be_row_major(type: Any) -> bool:
    if not isinstance(type.layout, ir.StridedLayoutAttr):
        return bool(type.affine_map == ir.AffineMap.get_identity(type.rank))
    shape = [size if size >= 0 else poly.symbol(0).poly for size in type.shape]
    stated = [type.layout.offset, *type.layout.strides]
    return all(number in (build.DYNAMIC, wanted) for number, wanted in zip(stated, [0, *poly.strides(shape)]))


def _tidy(main: Any) -> None:
    """Drop what manages memory, read each global once at the start, and return tensors in place of memrefs."""
    globals: dict[str, Value] = {}
    for op in all_operations(main):
        if op.name in ("memref.dealloc", "bufferization.dealloc_tensor"):
            op.erase()
        elif op.name in ("memref.assume_alignment", "memref.distinct_objects"):  # the caller promises neither
            for result, operand in zip(op.results, op.operands):
                result.replace_all_uses_with(operand)
            op.erase()
        elif op.name == "memref.get_global":
            if (name := op.attributes["name"].value) not in globals:
                globals[name] = op.clone(ip=ir.InsertionPoint.at_block_begin(body_of(main))).results[0]
            op.results[0].replace_all_uses_with(globals[name])
            op.erase()
        elif op.name == "bufferization.to_tensor":
            op.attributes["restrict"] = ir.UnitAttr.get()  # without it, upstream refuses to bufferize
    end = operations_in(body_of(main))[-1]
    for number, value in enumerate(end.operands):
        if is_memref(value):
            with ir.InsertionPoint(end), end.location:
                type = as_tensor_type(value.type)
                end.operands[number] = build.value("bufferization.to_tensor", [value], type, restrict=ir.UnitAttr.get())


class _Host(Copier):
    """Writes the new `main`. For a buffer, `values` has the tensor that it holds now."""

    def __init__(self, module: ir.Module, needed: set[Value]) -> None:
        super().__init__()
        self._module, self._needed, self._count = module, needed, 0

    def call(self, step: Step) -> None:
        name = f"{NAME_PREFIX}{self._count}"
        if kernel := write_kernel(self._module, name, step, self._needed):
            self._count += 1
            operands = [self.value(value) for value in (*kernel.starts, *kernel.inputs)]
            types = [as_tensor_type(value.type) for value in kernel.outputs]
            attributes = {"kernel": ir.FlatSymbolRefAttr.get(name), IN_PLACE: len(kernel.starts)}
            self.define(kernel.outputs, build.operation(CALL_WRITTEN, operands, types, **attributes).results)

    def copy(self, op: Any) -> Any:
        """Copy an operation. One on whole buffers becomes its counterpart on tensors."""
        if op.name.startswith(("memref.", "bufferization.")):
            with op.location:
                self.define(list(op.results) or [op.operands[1]], [self._on_tensors(op)])
        elif any(map(is_memref, op.operands)):
            outputs, copy = [op.operands[number] for number in output_numbers(op)], super().copy(op)
            types = [self.values[output].type for output in outputs]
            attributes = {name: op.attributes[name] for name in op.attributes}
            with op.location:
                new = build.operation(op.name, list(copy.operands), types, len(op.regions), **attributes)
            for old_region, region in zip(copy.regions, new.regions):
                old_region.blocks[0].append_to(region)
            copy.erase()
            self.define(outputs, new.results)
        else:
            super().copy(op)

    def _on_tensors(self, op: Any) -> Value:
        """The result of an operation on whole buffers, or else the new contents of its second operand."""
        operands = [self.value(value) for value in op.operands]
        if op.name == "memref.dim":
            return build.value("tensor.dim", operands, "index")
        if op.name == "memref.get_global":
            return self._global(op)
        if op.name == "bufferization.alloc_tensor" and segments(op)[1]:
            return operands[0]
        if op.name in ("memref.alloc", "memref.alloca", "bufferization.alloc_tensor"):
            return build.value("tensor.empty", operands[: len(segments(op)[0])], as_tensor_type(op.results[0].type))
        if op.name in ("bufferization.to_buffer", "bufferization.to_tensor"):
            return operands[0]
        source, destination = operands  # of a copy, whose shapes the conversion then checks
        index = poly.counters(source.type.rank)
        copy = build.generic([(source, index)], [(destination, index)], len(index))
        with build.block(copy.regions[0], [source.type.element_type] * 2) as (element, _):
            build.operation("linalg.yield", [element])
        return copy.result

    def _global(self, op: Any) -> Value:
        value = ir.SymbolTable(self._module.operation)[op.attributes["name"].value].attributes.get("initial_value")
        if is_written(op.results[0]):
            raise unsupported(op, "gives a global that is written, but a file keeps no state: make it an argument")
        if value is None or isinstance(value, ir.UnitAttr):
            raise unsupported(op, "gives a global that has no initial value")
        return build.value("arith.constant", [], value.type, value=value)
