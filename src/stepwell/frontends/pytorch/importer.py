"""Import nodes of an FX graph as a function in the torch backend contract.

The toolchain's own importer copies weights into the IR and fails on most expressions of sizes.
"""

import operator
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch_mlir import ir

from stepwell.frontends.pytorch import nodes, symbolic
from stepwell.frontends.pytorch.support import DTYPES
from stepwell.frontends.torch_dialect import dtypes
from stepwell.frontends.torch_dialect.convert import BIND_SHAPE
from stepwell.ir import build, poly
from stepwell.ir.build import Value
from stepwell.ir.context import building, context, to_bytecode
from stepwell.ir.sizes import symbol_attributes

_DTYPE_NUMBERS = {dtype: number for number, dtype in dtypes.DTYPES.items()}
_ENUMERATIONS: dict[Any, int] = {
    **{dtype: _DTYPE_NUMBERS[name] for dtype, name in DTYPES.items()},
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_LOCK = threading.Lock()  # the context is not safe for concurrent use


@dataclass(frozen=True)
class Port:
    """A tensor that enters or leaves the function, with its dimensions in the order that they have in memory."""

    node: Node
    order: tuple[int, ...] | None = None

    @property
    def shape(self) -> list[Any]:
        shape = nodes.value_of(self.node).shape
        return [shape[dim] for dim in self.order or range(len(shape))]

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(self.order or ())), key=(self.order or ()).__getitem__)


def import_graph(
    symbols: Mapping[Any, tuple[float, float]],
    inputs: Sequence[Port],
    weights: Sequence[Port],
    body: Sequence[Node],
    outputs: Sequence[Port],
    aliases: Mapping[Node, Node] | None = None,
    conditions: Sequence[tuple[Any, str]] = (),
) -> bytes:
    """Return bytecode.

    `symbols` gives the range of each sympy symbol, `aliases` names weights that are tied, and `conditions` are
    translated guards, each with its message.
    """
    with _LOCK, building():
        module = ir.Module.create()
        module.operation.attributes["stepwell.stage"] = build.attribute("input")
        ports = [*inputs, *weights]
        types = [build.parse_type("!torch.int")] * len(symbols) + [_port_type(port) for port in ports]
        marks = [symbol_attributes(poly.symbol(0, *bounds)) for bounds in symbols.values()]
        marks += [{}] * len(inputs) + [{"stepwell.weight": ir.UnitAttr.get()}] * len(weights)
        with ir.InsertionPoint(module.body):
            func = build.function("main", types, [_port_type(port) for port in outputs], arg_attrs=marks)
        with build.block(func.regions[0], types) as arguments:
            importer = _Importer(dict(zip(symbols, arguments)))
            for port, argument in zip(ports, arguments[len(symbols) :]):
                importer.bind_shape(argument, port.shape)
                importer.values[port.node] = importer.permute(argument, port.inverse, Port(port.node))
            importer.values.update((alias, importer.values[node]) for alias, node in (aliases or {}).items())
            for condition, message in conditions:
                importer.require(condition, message)
            for node in body:
                importer.add(node)
            build.operation("func.return", [importer.permute(importer.values[p.node], p.order, p) for p in outputs])
        return to_bytecode(module)


def _static(size: Any) -> Any:
    return int(size.node.expr) if isinstance(size, torch.SymInt) and size.node.expr.is_Integer else size


def _tensor_type(shape: Sequence[Any], dtype: torch.dtype) -> Any:
    dims = ",".join(str(size) if isinstance(size, int) else "?" for size in map(_static, shape))
    return build.parse_type(f"!torch.vtensor<[{dims}],{dtypes.SPELLINGS[DTYPES[dtype]]}>")


def _result_type(tensor: torch.Tensor | None) -> Any:
    return build.parse_type("!torch.none") if tensor is None else _tensor_type(tensor.shape, tensor.dtype)


def _port_type(port: Port) -> Any:
    return _tensor_type(port.shape, nodes.value_of(port.node).dtype)


class _Importer:
    def __init__(self, symbols: dict[Any, Value]) -> None:
        self.values: dict[Node, Any] = {}
        self._scalars: dict[tuple[type, Any], Value] = {
            (sympy.Symbol, symbol): value for symbol, value in symbols.items()
        }

    def add(self, node: Node) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.all_input_nodes[0]][node.args[1]]
            return
        line = nodes.source_line(node)
        with ir.Location.file(*line, 0) if line else ir.Location.unknown():
            name, found = nodes.operator_name(node.target), nodes.value_of(node)
            schema = node.target._schema.arguments  # type: ignore[union-attr]
            operands = [self._argument(value, str(a.type)) for value, a in zip(nodes.arguments(node).values(), schema)]
            if name == "aten.as_strided":
                operands[0], operands[3] = self._storage(node)
            tensors = [] if found is None else [found] if isinstance(found, torch.Tensor) else found
            results = self._call(name, operands, [_result_type(tensor) for tensor in tensors])
            for result, tensor in zip(results, tensors):
                self.bind_shape(result, () if tensor is None else tensor.shape)
            self.values[node] = results[0] if isinstance(found, torch.Tensor) else results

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
        """An operand from an FX argument, given the type that the operator's schema names."""
        if isinstance(value, Node):
            if not nodes.is_number(value):
                return self.values[value]
            value = nodes.value_of(value)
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
        key = (sympy.Symbol, value) if isinstance(value, sympy.Symbol) else (type(value), repr(value))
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
