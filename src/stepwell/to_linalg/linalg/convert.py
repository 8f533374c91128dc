"""The conversion of upstream's linalg on tensors to the few forms that our passes read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.function import AS_WRITTEN, BY_REFERENCE, UPDATES
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import all_operations, entry_function, functions, name_of, source_line
from stepwell.ir.mlir.marks import mark
from stepwell.ir.written.kernels import run_on_function, written_kernels
from stepwell.ir.written.operands import PACKING
from stepwell.ir.written.scripts import ENTRY_NAME
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.entry import Entry
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.linalg.control_flow import boxed, unboxed
from stepwell.to_linalg.linalg.lowering import LOWERINGS, Facts, Item, Lowering, Node, dtype_of
from stepwell.to_linalg.linalg.own_form import OWN_FORM, OWN_LOWERINGS, OwnEntry
from stepwell.to_linalg.linalg.packing import expand_packing
from stepwell.to_linalg.linalg.structured import structured
from stepwell.to_linalg.linalg.upstream import UNSIGNED, lower_with_upstream
from stepwell.to_linalg.linalg.written.launch import launch
from stepwell.to_linalg.linalg.written.outline import CALL_WRITTEN, outline_written
from stepwell.to_linalg.linalg.written.partition import runs_as_written

DIALECT = "stepwell.dialect"  # on a module that another tool wrote: "linalg", "tosa" or "torch"
ALIASES = "stepwell.aliases"  # on a module that a script has changed: what `convert_upstream` returned before that


def convert_upstream(module: ir.Module) -> dict[str, str | int]:
    """Convert a module, and return each open dimension that must equal another or a number, with that one."""
    attributes, dialect = module.operation.attributes, mark(module, DIALECT)
    aliases: dict[str, str | int] = {entry.name: entry.attr.value for entry in attributes.get(ALIASES, ())}
    for name in (DIALECT, ALIASES, ENTRY_NAME):
        if name in attributes:
            del attributes[name]
    lower_with_upstream(module, dialect)
    _leave_only_tensors(module)
    callees = {name_of(func): func for func in functions(module)}
    # The types do not say which open dimensions are equal. The operations do, so convert again once that is known.
    while True:
        conversion = _Conversion(callees, None if dialect == OWN_FORM else aliases)
        entry = conversion.entry
        if isinstance(entry, OwnEntry) or not _add_aliases(aliases, entry, conversion.facts.equal):
            break
    kernels = ir.Module.create()  # which holds them while all else in the module is replaced
    for func in written_kernels(module):
        kernels.body.append(func)
    entry.finish(conversion.results)
    for func in functions(kernels):
        module.body.append(func)
    return aliases


def _leave_only_tensors(module: ir.Module) -> None:
    """Outline whatever runs as written, and spell out the operations that have no lowering of their own."""
    operations = all_operations(module)
    signature = entry_function(module).attributes["function_type"].value
    if any(isinstance(type, ir.MemRefType) for type in signature.inputs) or any(map(runs_as_written, operations)):
        outline_written(module, entry_function(module))
        operations = all_operations(module)
    has_affine = any(op.name.startswith("affine.") for op in operations)
    for op in [op for op in operations if op.name in PACKING]:
        expand_packing(op)
    for func in functions(module) if has_affine else ():
        if AS_WRITTEN not in func.attributes:
            run_on_function(func, "affine-expand-index-ops", "lower-affine")


def _add_aliases(aliases: dict[str, str | int], entry: Entry, equal: Sequence[tuple[Size, Size]]) -> bool:
    names = {size: name for name, size in entry.symbols.items()}
    order: list[str | int] = list(entry.symbols)
    count = len(aliases)

    def root(size: Size) -> str | int:
        name = size if isinstance(size, int) else names[size]
        while isinstance(name, str) and name in aliases:
            name = aliases[name]
        return name

    for pair in equal:
        if all(size in names or (isinstance(size, int) and size >= 0) for size in pair):
            first, last = sorted(map(root, pair), key=lambda name: order.index(name) if name in order else -1)
            if isinstance(last, str) and first != last:
                aliases[last] = first
    return len(aliases) > count


class _Conversion:
    def __init__(self, callees: dict[str, Any], aliases: dict[str, str | int] | None) -> None:
        """Convert `main` once, given the dimensions known to be equal. With None, `main` states its own symbols."""
        self._callees, func = callees, callees["main"]
        self._values: dict[Value, Item] = {}
        self._lowerings: dict[str, Lowering] = LOWERINGS | (OWN_LOWERINGS if aliases is None else {})
        self._lowerings[CALL_WRITTEN] = launch
        self.facts = Facts()
        body = func.regions[0].blocks[0]
        self.entry: Entry | OwnEntry
        if aliases is None:
            self.entry = OwnEntry(func)
            inputs = self.entry.items
        else:
            ports = zip(body.arguments, argument_attributes(func))
            self.entry = Entry(
                func, [(_dims(value.type), _dtype(value.type, marks)) for value, marks in ports], aliases
            )
            inputs = unboxed([Array(x.tensor, x.shape, x.tensor.type) for x in self.entry.arguments], body.arguments)
            if BY_REFERENCE in func.attributes:
                self.entry.scope.function.attributes |= {key: func.attributes[key] for key in (UPDATES, BY_REFERENCE)}
        where = f"the function at {source_line(func.location)}"
        node = Node(self.entry.scope, [], func.location, where, func, self.facts, self._block)
        results = boxed(node, node.run(body, *inputs))
        marks = func.attributes["res_attrs"] if "res_attrs" in func.attributes else [{}] * len(results)
        self.results = [
            Array(x.tensor, x.shape, _dtype(type, own_marks))
            for x, type, own_marks in zip(results, func.attributes["function_type"].value.results, marks)
        ]

    def _block(self, outer: Node, block: Any, arguments: Sequence[Item]) -> list[Item]:
        self._values.update(zip(block.arguments, arguments))
        *operations, end = (op.operation for op in block.operations)
        for op in operations:
            self._values.update(zip(op.results, self._lower(_node(outer, op), op)))
        if len(end.successors):
            raise _node(outer, end).unsupported("is not supported: control flow must be in the scf dialect")
        return [self._values[operand] for operand in end.operands]

    def _lower(self, node: Node, op: Any) -> Sequence[Item]:
        operands = [self._values[operand] for operand in op.operands]
        for value in op.results:
            node.type_of(value)
            if node.loops is not None and isinstance(value.type, ir.RankedTensorType):
                raise node.unsupported("is not supported in the body of an operation, since it makes a tensor")
        if op.name == "func.call":
            regions = self._callees[op.attributes["callee"].value].regions
            if not len(regions[0].blocks):
                raise node.unsupported(f"calls {op.attributes['callee']}, which has no body")
            return node.run(regions[0].blocks[0], *operands)
        if op.name in self._lowerings:
            results = self._lowerings[op.name](node, *operands)
        elif op.name.startswith("linalg.") and (maps := get_indexing_maps(op)) is not None:
            results = structured(node, maps, operands)
        else:
            raise node.unsupported("is not supported")
        return results if isinstance(results, Sequence) else [results]


def _node(outer: Node, op: Any) -> Node:
    where = f"{op.name} at {line}" if (line := source_line(op.location)) else op.name
    return replace(outer, location=op.location, where=where, source=op)


def _dims(type: Any) -> list[int | None]:
    return [size if size >= 0 else None for size in type.shape] if isinstance(type, ir.RankedTensorType) else []


def _dtype(type: Any, marks: Any) -> str:
    dtype = dtype_of(type)
    if dtype is None:
        raise UnsupportedError(f"an input or a result has the type {type}, which is not supported")
    return f"u{dtypes.storage(dtype)[1:]}" if UNSIGNED in marks else dtype
