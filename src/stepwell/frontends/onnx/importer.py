"""Write an ONNX graph in the torch dialect, with each node as a `torch.operator` that has the node's attributes.

Results have no types here: the conversion to linalg works out shapes more exactly than ONNX's inference does.
"""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto
from torch_mlir import ir

from stepwell.errors import InputError, UnsupportedError
from stepwell.frontends.model import Model
from stepwell.frontends.onnx.functions import Functions, types_in
from stepwell.frontends.onnx.recompose import SINCE_OPSET, with_log_softmax
from stepwell.frontends.onnx.schemas import check_node
from stepwell.frontends.onnx.structure import MOST_INLINE, in_order, inputs_of
from stepwell.frontends.onnx.tensors import Tensors
from stepwell.ir.mlir import build
from stepwell.ir.mlir.build import Value
from stepwell.ir.mlir.context import building, to_bytecode
from stepwell.runtime.arrays import Bytes
from stepwell.to_linalg.builder import dtypes
from stepwell.to_linalg.builder.entry import DIMS, DTYPE, NAME
from stepwell.to_linalg.onnx.convert import BODIES, OPSET, PREFIX
from stepwell.to_linalg.onnx.lowering import DTYPES, LOWERINGS

_NO_NAMES = ("?", "*", "-1", "None")  # what some exporters call every open dimension


def import_graph(
    model: onnx.ModelProto, inputs: Sequence[ValueInfoProto], shapes: Mapping[str, tuple[int, ...]], tensors: Tensors
) -> Model:
    """Return the module with its weights. `shapes` fixes the shapes of some inputs, by name."""
    with building():
        module = ir.Module.create()
        module.operation.attributes["stepwell.stage"] = build.attribute("input")
        with ir.InsertionPoint(module.body):
            func = build.function("main", [], [])
        types, marks = zip(*(_input(value, shapes.get(value.name)) for value in inputs)) if inputs else ((), ())
        with build.block(func.regions[0], types) as arguments:
            importer = _Importer(Functions(model), tensors, func.regions[0].blocks[0])
            values = ChainMap(dict(zip((value.name for value in inputs), arguments)))
            names = _Names(values, types_in(model), opsets_of(model) or {"": 1})
            results = importer.graph(model.graph, names)
            _refuse_missing(importer.missing)
            build.operation("func.return", results)
        signature = ir.FunctionType.get(
            [a.type for a in func.regions[0].blocks[0].arguments], [r.type for r in results]
        )
        func.attributes["function_type"] = ir.TypeAttr.get(signature)
        func.attributes["arg_attrs"] = build.attribute(
            [*marks, *[{"stepwell.weight": ir.UnitAttr.get()}] * len(importer.weights)]
        )
        func.attributes["res_attrs"] = build.attribute([{NAME: value.name} for value in model.graph.output])
        module.operation.attributes[OPSET] = build.attribute(names.opsets.get("", 1))
        return Model(to_bytecode(module), importer.weights, weight_names=tuple(importer.weight_names))


def _refuse_missing(nodes: Mapping[str, Sequence[str]]) -> None:
    """Name every operator that has no lowering, with the first of its nodes and how many it has."""
    if not nodes:
        return
    listed = [f"{name} at {labels[0]}" for name, labels in nodes.items()]
    if sum(map(len, nodes.values())) > 1:
        listed = [f"{text} ({len(own)} node{'s' * (len(own) > 1)})" for text, own in zip(listed, nodes.values())]
    message = (
        f"the operator {listed[0]} is" if len(listed) == 1 else f"{len(listed)} operators, {'; '.join(listed)}, are"
    )
    advice = ""
    if any(name.startswith("com.microsoft.nchwc.") for name in nodes):
        advice = (
            ". The file does not say which processor's layout its `nchwc` operators have: "
            "compile the original, or save it from ONNX Runtime with ORT_ENABLE_EXTENDED"
        )
    raise UnsupportedError(f"{message} not supported{advice}")


def opsets_of(owner: Any) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}


def _dtype(number: int, what: str) -> str:
    if number not in DTYPES:
        name = TensorProto.DataType.Name(number).lower() if number in TensorProto.DataType.values() else number
        raise UnsupportedError(f"{what} is of type {name}, which is not supported")
    return DTYPES[number]


def _type(dims: Iterable[int | None], dtype: str) -> Any:
    shape = ",".join("?" if size is None else str(size) for size in dims)
    return build.parse_type(f"!torch.vtensor<[{shape}],{dtypes.SPELLINGS['u8' if dtype in dtypes.SMALL else dtype]}>")


def _input(value: ValueInfoProto, example: tuple[int, ...] | None) -> tuple[Any, dict[str, Any]]:
    what, tensor = f"input {value.name!r}", value.type.tensor_type
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"{what} is a {str(value.type.WhichOneof('value')).removesuffix('_type')}, not a tensor")
    dims = [dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim]
    if not tensor.HasField("shape") and example is None:
        raise InputError(f"the model does not state the rank of {what}: give example_inputs")
    if (
        tensor.HasField("shape")
        and example is not None
        and (len(dims) != len(example) or any(size not in (None, given) for size, given in zip(dims, example)))
    ):
        raise InputError(f"the example of {what} must have shape {tuple(dims)}, not {example}")
    names = [dim.dim_param for dim, size in zip(tensor.shape.dim, dims) if size is None and example is None]
    names = ["" if name in _NO_NAMES else name for name in names]
    dtype = _dtype(tensor.elem_type, what)
    marks = {NAME: value.name, DIMS: names} | ({DTYPE: dtype} if dtype in dtypes.SMALL else {})
    return _type(dims if example is None else example, dtype), marks


@dataclass(frozen=True)
class _Names:
    """What the nodes of a graph, or of a function's body, refer to."""

    values: ChainMap[str, Value]
    types: Mapping[str, TypeProto]
    opsets: dict[str, int]
    caller: str = ""  # the node whose body this is

    def value(self, name: str, reader: str) -> Value:
        if name not in self.values:
            raise InputError(f"the model is not valid: {reader} reads {name!r}, which is not defined")
        return self.values[name]


class _Importer:
    def __init__(self, functions: Functions, tensors: Tensors, entry: Any) -> None:
        self._functions, self._tensors, self._entry = functions, tensors, entry
        self.weights: list[Bytes] = []
        self.weight_names: list[str] = []
        self.missing: defaultdict[str, list[str]] = defaultdict(list)  # the nodes of each operator that we lack

    def graph(self, graph: GraphProto, names: _Names) -> list[Value]:
        if graph.sparse_initializer:
            raise UnsupportedError(
                f"initializer {graph.sparse_initializer[0].values.name!r} is sparse, which is not supported"
            )
        for tensor in graph.initializer:
            names.values[tensor.name] = self._constant(tensor, f"initializer {tensor.name!r}")
        nodes = in_order(graph)
        for node in with_log_softmax(graph, nodes) if names.opsets.get("", 1) >= SINCE_OPSET else nodes:
            self._node(node, names)
        return [names.value(value.name, "an output") for value in graph.output]

    def _constant(self, tensor: TensorProto, what: str) -> Value:
        dtype = _dtype(tensor.data_type, what)
        if math.prod(tensor.dims) <= MOST_INLINE:
            return self._operator("Constant", [], 1, {"value": _tensor(self._tensors, tensor, what)}).result
        data = self._tensors.read(tensor, what)
        # Zero points for each channel are mostly all 0, and a product of integers is cheaper if it knows that.
        if dtype in ("i8", "u8") and len(tensor.dims) == 1 and (data == data[0]).all():
            one = {
                "dtype": dtype,
                "shape": list(tensor.dims),
                "data": ir.DenseI8ArrayAttr.get(data[:1].view(np.int8).tolist()),
            }
            return self._operator("Constant", [], 1, {"value": one}).result
        self.weights.append(data)
        self.weight_names.append(what)
        weight = self._entry.add_argument(_type(tensor.dims, dtype), ir.Location.current)
        # The torch dialect lacks some of the small types, so they are all passed as bytes.
        return (
            self._operator("BitCast", [weight], 1, {"to": tensor.data_type}).result if dtype in dtypes.SMALL else weight
        )

    def _operator(
        self, name: str, operands: list[Value], results: int, attributes: dict[str, Any], regions: int = 0
    ) -> Any:
        types = [build.parse_type("!torch.vtensor")] * results
        marks = {PREFIX + key: value for key, value in attributes.items()}
        return build.operation("torch.operator", operands, types, regions, name=f"onnx.{name}", **marks)

    def _node(self, node: NodeProto, names: _Names) -> None:
        domain = "" if node.domain == "ai.onnx" else node.domain
        name = f"{domain}.{node.op_type}".lstrip(".")
        label = names.caller or f"node {node.name or next(iter(node.output), '')!r}"
        given = [names.value(source, f"{name} at {label}") if source else None for source in node.input]
        if not self._functions.is_local(node):
            check_node(node, names.opsets, names.types, f"{name} at {label}")
        with ir.Location.name(label):
            if name == "Constant" and [item.name for item in node.attribute] == ["value"]:
                results = [self._constant(node.attribute[0].t, label)]
            elif name in LOWERINGS and not self._functions.is_local(node):
                results = self._lowered(node, name, given, names, label)
            elif body := self._functions.body(node, names.opsets.get(domain, 1), names.types):
                opsets = names.opsets | opsets_of(body)
                bound = dict(zip((value.name for value in body.graph.input), filter(lambda v: v is not None, given)))
                body_results = iter(self.graph(body.graph, _Names(ChainMap(bound), types_in(body), opsets, label)))
                results = [next(body_results, None) if output else None for output in node.output]
            else:
                self.missing[name].append(label)
                results = list(self._operator(name, [], len(node.output), {}).results)
        names.values.update((output, result) for output, result in zip(node.output, results) if output)

    def _lowered(self, node: NodeProto, name: str, given: list[Value | None], names: _Names, label: str) -> list[Value]:
        graphs = {item.name: item.g for item in node.attribute if item.type == AttributeProto.GRAPH}
        attributes = {
            item.name: _attribute(self._tensors, item, label) for item in node.attribute if item.name not in graphs
        }
        operands = [
            build.value("torch.constant.none", [], "!torch.none") if value is None else value for value in given
        ]
        op = self._operator(name, operands, len(node.output), attributes, len(graphs))
        op.attributes[OPSET] = build.attribute(names.opsets.get("" if node.domain == "ai.onnx" else node.domain, 1))
        if graphs:
            op.attributes[BODIES] = build.attribute(list(graphs))
        for region, graph in zip(op.regions, graphs.values()):
            with build.block(region, [build.parse_type("!torch.vtensor")] * len(inputs_of(graph))) as arguments:
                values = names.values.new_child(dict(zip((value.name for value in inputs_of(graph)), arguments)))
                inner = _Names(values, names.types, names.opsets, names.caller)
                build.operation("torch.operator_terminator", self.graph(graph, inner))
        return list(op.results)


def _tensor(tensors: Tensors, tensor: TensorProto, what: str) -> dict[str, Any]:
    dtype = _dtype(tensor.data_type, what)
    return {
        "dtype": dtype,
        "shape": list(tensor.dims),
        "data": ir.DenseI8ArrayAttr.get(tensors.read(tensor, what).view(np.int8).tolist()),
    }


def _attribute(tensors: Tensors, attribute: AttributeProto, label: str) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(convert, value))
        if isinstance(value, TensorProto):
            return _tensor(tensors, value, f"attribute {attribute.name!r} of {label}")
        if isinstance(value, float):
            return ir.FloatAttr.get_f64(value)
        if not isinstance(value, int | bytes):
            raise UnsupportedError(f"attribute {attribute.name!r} of {label} is of a kind that is not supported")
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    if attribute.ref_attr_name:
        raise InputError(
            f"the model is not valid: attribute {attribute.name!r} of {label} is a reference, outside a function"
        )
    return convert(onnx.helper.get_attribute_value(attribute))
