"""The conversion of upstream's linalg on tensors to the few forms that our passes read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir
from torch_mlir._mlir_libs._mlirDialectsLinalg import get_indexing_maps

from stepwell.errors import UnsupportedError
from stepwell.ir.loops.poly import Size
from stepwell.ir.loops.sizes import argument_attributes
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import functions, source_line
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.entry import Entry
from stepwell.to_linalg.builder.op import Array
from stepwell.to_linalg.linalg.control_flow import boxed, unboxed
from stepwell.to_linalg.linalg.lowering import LOWERINGS, Facts, Item, Node, dtype_of
from stepwell.to_linalg.linalg.structured import structured
from stepwell.to_linalg.linalg.upstream import UNSIGNED, lower_with_upstream

DIALECT = "stepwell.dialect"  # on a module that another tool wrote: "linalg", "tosa" or "torch"


def convert_upstream(module: ir.Module) -> None:
    lower_with_upstream(module, module.operation.attributes[DIALECT].value)
    del module.operation.attributes[DIALECT]
    callees = {func.attributes["sym_name"].value: func for func in functions(module)}
    aliases: dict[str, str | int] = {}
    # The types do not say which open dimensions are equal. The operations do, so convert again once that is known.
    while True:
        conversion = _Conversion(callees, aliases)
        if not _add_aliases(aliases, conversion.entry, conversion.facts.equal):
            return conversion.entry.finish(conversion.results)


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
    def __init__(self, callees: dict[str, Any], aliases: dict[str, str | int]) -> None:
        self._callees, func = callees, callees["main"]
        self._values: dict[Value, Item] = {}
        self.facts = Facts()
        body = func.regions[0].blocks[0]
        types = [
            (_dims(value.type), _dtype(value.type, marks))
            for value, marks in zip(body.arguments, argument_attributes(func))
        ]
        self.entry = Entry(func, types, aliases)
        where = f"the function at {source_line(func.location)}"
        node = Node(self.entry.scope, [], func.location, where, func, self.facts, self._block)
        inputs = [Array(x.tensor, x.shape, x.tensor.type) for x in self.entry.arguments]
        results = boxed(node, node.run(body, *unboxed(inputs, body.arguments)))
        marks = func.attributes["res_attrs"] if "res_attrs" in func.attributes else [{}] * len(results)
        self.results = [
            Array(x.tensor, x.shape, _dtype(type, its))
            for x, type, its in zip(results, func.attributes["function_type"].value.results, marks)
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
        if op.name in LOWERINGS:
            results = LOWERINGS[op.name](node, *operands)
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
