"""Import nodes of an FX graph as a function in the torch backend contract.

The toolchain's own importer copies weights into the IR and fails on most expressions of sizes.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import sympy
import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from torch_mlir import ir

from stepwell.frontends.pytorch import nodes, symbolic
from stepwell.frontends.pytorch.support import DTYPES, does_work, sizes_in_regions
from stepwell.ir.loops import poly
from stepwell.ir.loops.function import UPDATES
from stepwell.ir.loops.sizes import symbol_attributes
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import building, context, in_layer, to_bytecode
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.torch.complex_tensors import COMPLEX_NUMBER
from stepwell.to_linalg.torch.convert import BIND_SHAPE, MEASURED
from stepwell.to_linalg.torch.higher_order import BIND_SIZE

# The number of each type in PyTorch's enumeration `ScalarType`.
_DTYPE_NUMBERS = {"u8": 0, "i8": 1, "i16": 2, "i32": 3, "i64": 4, "f16": 5, "f32": 6, "f64": 7, "i1": 11, "bf16": 15}
_DTYPE_NUMBERS |= {"c32": 8, "c64": 9, "c128": 10}
_ENUMERATIONS: dict[Any, int] = {
    **{dtype: _DTYPE_NUMBERS[name] for dtype, name in DTYPES.items()},
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}

Ranges: TypeAlias = dict[Any, tuple[float, float]]  # of sympy symbols


@dataclass(frozen=True)
class Port:
    """A tensor that enters or leaves the function, with its dimensions in the order that they have in memory."""

    node: Node
    order: tuple[int, ...] | None = None

    @property
    def tensor(self) -> Any:
        return nodes.as_tensor(nodes.value_of(self.node))

    @property
    def shape(self) -> list[Any]:
        shape = self.tensor.shape
        return [shape[dim] for dim in self.order or range(len(shape))]

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(self.order or ())), key=(self.order or ()).__getitem__)


def ranges_in(body: Iterable[Node]) -> Ranges:
    """The range of each integer symbol that some nodes mention."""
    return {
        symbol: symbolic.bounds(value.node.shape_env.bound_sympy(symbol))
        for node in body
        for value in (*nodes.symbolic_values(node), *sizes_in_regions(node))
        for symbol in nodes.symbols_in(value)
        if symbol.is_integer
    }


@dataclass(frozen=True)
class Subgraph:
    """Some nodes of an FX graph, which become one function."""

    inputs: Sequence[Port]
    weights: Sequence[Port]
    body: Sequence[Node]
    outputs: Sequence[Port]
    aliases: Mapping[Node, Node] = field(default_factory=dict)  # nodes that stand for others, as tied weights do
    conditions: Sequence[tuple[Any, str]] = ()  # translated guards, each with its message
    # The numbers of each output that is the new value of an input, and of that input.
    updates: Sequence[tuple[int, int]] = ()
    marks: Sequence[str] = ()  # the names of unit attributes for the function


def import_graph(
    given: Ranges, measured: Ranges, functions: Mapping[str, Subgraph], names_layers: bool = False
) -> bytes:
    """Import `main`, and any layers that it calls, and return the module's bytecode.

    The caller passes the `given` symbols, and `main` computes the `measured` ones. With `names_layers`, each location
    also names its layer, so that two equal layers no longer give the same bytecode.
    """
    with building():
        module = ir.Module.create()
        module.operation.attributes["stepwell.stage"] = build.attribute("input")
        for name, subgraph in functions.items():
            with ir.InsertionPoint(module.body):
                _import_function(name, subgraph, given, measured if name == "main" else {}, names_layers)
        return to_bytecode(module)


def _import_function(name: str, subgraph: Subgraph, given: Ranges, measured: Ranges, names_layers: bool) -> None:
    symbols, ports, unit = given | measured, [*subgraph.inputs, *subgraph.weights], ir.UnitAttr.get()
    types = [build.parse_type("!torch.int")] * len(symbols) + [_port_type(port) for port in ports]
    marks = [symbol_attributes(poly.symbol(0, *bounds)) for bounds in symbols.values()]
    marks[len(given) :] = [mark | {MEASURED: unit} for mark in marks[len(given) :]]
    marks += [{}] * len(subgraph.inputs) + [{"stepwell.weight": unit}] * len(subgraph.weights)
    attributes = dict.fromkeys(subgraph.marks, unit)
    if subgraph.updates:
        attributes[UPDATES] = [list(pair) for pair in subgraph.updates]
    func = build.function(name, types, [_port_type(port) for port in subgraph.outputs], arg_attrs=marks, **attributes)
    with build.block(func.regions[0], types) as arguments:
        scalars: dict[tuple[type, Any], Value] = {(sympy.Symbol, s): value for s, value in zip(symbols, arguments)}
        importer = _Importer(scalars, set(measured), names_layers)
        for port, argument in zip(ports, arguments[len(symbols) :]):
            importer.bind_shape(argument, port.shape)
            importer.values[port.node] = importer.permute(argument, port.inverse, Port(port.node))
        importer.values.update((alias, importer.values[node]) for alias, node in subgraph.aliases.items())
        for condition, message in subgraph.conditions:
            importer.require(condition, message)
        for node in subgraph.body:
            importer.add(node)
        results = [importer.permute(importer.values[port.node], port.order, port) for port in subgraph.outputs]
        build.operation("func.return", results)


def _static(size: Any) -> Any:
    is_fixed = isinstance(size, torch.SymInt) and (expr := symbolic.simplified(size.node.expr)).is_Integer
    return int(expr) if is_fixed else size


def _tensor_type(shape: Sequence[Any], dtype: torch.dtype) -> Any:
    dims = ",".join(str(size) if isinstance(size, int) else "?" for size in map(_static, shape))
    return build.parse_type(f"!torch.vtensor<[{dims}],{dtypes.SPELLINGS[DTYPES[dtype]]}>")


def _result_type(tensor: torch.Tensor | None) -> Any:
    return build.parse_type("!torch.none") if tensor is None else _tensor_type(tensor.shape, tensor.dtype)


def _port_type(port: Port) -> Any:
    return _tensor_type(port.shape, port.tensor.dtype)


class _Importer:
    def __init__(self, scalars: dict[tuple[type, Any], Value], pending: set[Any], names_layers: bool) -> None:
        self.values: dict[Node, Any] = {}
        self._scalars = scalars
        self._pending = pending  # the measured symbols that have no value yet
        self._names_layers = names_layers

    def _location(self, node: Node) -> Any:
        line = nodes.source_line(node)
        location = ir.Location.name(nodes.operator_name(node.target), ir.Location.file(*line, 0) if line else None)
        return in_layer(location, nodes.layer_name(node)) if self._names_layers else location

    def add(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
            return
        with self._location(node):
            traced = nodes.value_of(node)
            if nodes.is_number(node):
                self._read_number(traced, self.values[node.all_input_nodes[0]])
                return
            values = [] if traced is None else [traced] if isinstance(traced, torch.Tensor) else traced
            results = self._control(node, values) if nodes.regions(node) else self._operator(node, values)
            for result, value in zip(results, values):
                if isinstance(value, torch.Tensor):
                    self.bind_shape(result, value.shape)
                    self._pending.difference_update(nodes.symbols_in(value))
                elif value is not None:
                    self._read_number(value, result)
            self.values[node] = results[0] if isinstance(traced, torch.Tensor) else results

    def _operator(self, node: Node, results: Sequence[Any]) -> list[Value]:
        name, schema = nodes.operator_name(node.target), node.target._schema.arguments  # type: ignore[union-attr]
        operands = [self._argument(value, str(a.type)) for value, a in zip(nodes.arguments(node).values(), schema)]
        if name == "aten.as_strided":
            operands[0], operands[3] = self._storage(node)
        return self._call(name, operands, [_result_type(tensor) for tensor in results])

    def _control(self, node: Node, results: Sequence[Any]) -> list[Value | None]:
        """Import a `cond`, whose operand is its flag, or a `while_loop`, whose operands are its starting values.

        Their regions read all other values from outside.
        """
        *first, captured = (arg for arg in node.args if not nodes.is_graph(arg))
        operands = list(map(self._tensor, pytree.tree_leaves(first)))
        types = [_result_type(nodes.as_tensor(result)) for result in results if result is not None]
        name = f"torch.{nodes.operator_name(node.target)}"
        op = build.operation("torch.operator", operands, types, 2, name=name)
        for region, graph in zip(op.regions, nodes.regions(node)):
            with build.block(region, [] if name.endswith("cond") else types) as arguments:
                outside = [self.values.get(arg) for arg in cast(Sequence[Node], captured)]
                _Importer(dict(self._scalars), self._pending, self._names_layers)._region(graph, arguments, outside)
        made = iter(op.results)
        return [None if result is None else next(made) for result in results]

    def _region(self, graph: Graph, arguments: list[Value], outside: list[Value | None]) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        self.values.update(zip(placeholders, arguments + outside))
        for node, argument in zip(placeholders, arguments):
            if nodes.is_number(node):
                self._read_number(nodes.value_of(node), argument)
        for node in filter(does_work, graph.nodes):
            self.add(node)
        results = [result for result in pytree.tree_leaves(graph.output_node().args) if result is not None]
        build.operation("torch.operator_terminator", list(map(self._tensor, results)))

    def _tensor(self, value: Any) -> Value:
        if isinstance(traced := nodes.value_of(value), torch.Tensor):
            return self.values[value]
        operands = [self._argument(value, "number"), *[self._scalar(None)] * 4]
        return self._call("aten.scalar_tensor", operands, [_result_type(nodes.as_tensor(traced))])[0]

    def _read_number(self, number: Any, tensor: Value) -> None:
        """Read a tensor's one element, and bind it to the number that tracing recorded for it.

        That number is a new symbol, unless tracing has learnt what it must equal.
        """
        is_float = isinstance(number, float | torch.SymFloat)
        type = build.parse_type("!torch.float" if is_float else "!torch.int")
        (value,) = self._call("aten._local_scalar_dense", [tensor], [type])
        symbols = nodes.symbols_in(number)
        if len(symbols) == 1 and (sympy.Symbol, symbols[0]) not in self._scalars:
            self._scalars[sympy.Symbol, symbols[0]] = value
        elif len(symbols) == 1 and symbols[0] in self._pending:
            self._pending.remove(symbols[0])
            build.operation(BIND_SIZE, [value, self._scalar(symbols[0])])
        elif not is_float:
            build.operation(BIND_SIZE, [value, self._argument(number, "number")])

    def require(self, condition: Any, message: str) -> None:
        self._call("aten._assert_scalar", [self._argument(condition, "number"), self._scalar(message)], [])

    def _storage(self, view: Node) -> tuple[Value, Value]:
        """The tensor that owns a view's memory, in the order of that memory, and the view's offset in it."""
        owner = nodes.storage_owner(view)
        port = Port(owner, nodes.memory_order(nodes.value_of(owner)))
        offset = nodes.value_of(view).storage_offset() - nodes.value_of(owner).storage_offset()
        return self.permute(self.values[owner], port.order, port), self._argument(offset, "int")

    def permute(self, value: Value, order: Sequence[int] | None, result: Port) -> Value:
        if not order or list(order) == sorted(order):
            return value
        (permuted,) = self._call(
            "aten.permute", [value, self._argument(list(order), "List[int]")], [_port_type(result)]
        )
        self.bind_shape(permuted, result.shape)
        return permuted

    def bind_shape(self, value: Value, shape: Sequence[Any]) -> None:
        if open_dims := [size for size in map(_static, shape) if not isinstance(size, int)]:
            build.operation(BIND_SHAPE, [value, *(self._scalar(symbolic.translate(size)) for size in open_dims)])

    def _call(self, name: str, operands: Sequence[Value], types: Sequence[Any]) -> list[Value]:
        if context().is_registered_operation(f"torch.{name}"):
            op = build.operation(f"torch.{name}", operands, types)
            try:
                op.verify()
                return list(op.results)
            except ir.MLIRError:  # the dialect is stricter than PyTorch here and there, as on rank-0 operands
                op.erase()
        return list(build.operation("torch.operator", operands, types, name=f"torch.{name}").results)

    def _argument(self, value: Any, kind: str) -> Value:
        """Import an FX argument as an operand. `kind` is the type that the operator's schema names."""
        if isinstance(value, Node):
            if not nodes.is_number(value):
                return self.values[value]
            value = nodes.value_of(value)
        if isinstance(value, complex):
            parts = [self._scalar(part) for part in (value.real, value.imag)]
            return self._call(COMPLEX_NUMBER, parts, [build.parse_type("!torch.number")])[0]
        if isinstance(value, int) and "List" in kind:
            value = [value]
        if isinstance(value, list | tuple):
            element = (
                "optional<vtensor>"
                if "Optional[Tensor]" in kind
                else "vtensor"
                if "Tensor" in kind
                else kind.rpartition("[")[2].rstrip("]")
            )
            return build.value(
                "torch.prim.ListConstruct", [self._argument(item, element) for item in value], f"!torch.list<{element}>"
            )
        if isinstance(value, nodes.SYMBOLIC):
            value = symbolic.translate(value)
        elif value is not None and kind in ("float", "bool"):
            value = float(value) if kind == "float" else bool(value)
        operand = self._scalar(value)
        type = str(operand.type).removeprefix("!torch.")
        if type == "bool" and ("number" in kind or "Tensor" in kind):
            operand = self._call("aten.Int.bool", [operand], [build.parse_type("!torch.int")])[0]
        if "Tensor" in kind and value is not None:
            dtype = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}[type]
            return self._call("prim.NumToTensor.Scalar", [operand], [_tensor_type([], dtype)])[0]
        return operand

    def _scalar(self, value: Any) -> Value:
        key = (sympy.Symbol, value) if isinstance(value, sympy.Expr) else (type(value), repr(value))
        if key not in self._scalars:
            self._scalars[key] = self._new_scalar(value)
        return self._scalars[key]

    def _new_scalar(self, value: Any) -> Value:
        if isinstance(value, symbolic.Call):
            return self._call(
                value.name, [self._scalar(arg) for arg in value.args], [build.parse_type(f"!torch.{value.type}")]
            )[0]
        if value is None:
            return build.value("torch.constant.none", [], "!torch.none")
        if isinstance(value, torch.device):
            return build.value("torch.constant.device", [], "!torch.Device", value=str(value))
        if isinstance(value, float):
            return build.value("torch.constant.float", [], "!torch.float", value=ir.FloatAttr.get_f64(value))
        value = value if isinstance(value, int | str) else _ENUMERATIONS[value]
        return build.value(f"torch.constant.{type(value).__name__}", [], f"!torch.{type(value).__name__}", value=value)
