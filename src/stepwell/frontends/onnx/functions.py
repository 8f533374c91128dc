"""The bodies of a model's own functions, and of the standard operators that are defined by other operators."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from stepwell.errors import InputError
from stepwell.frontends.onnx.structure import repeated, without_weights


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph, and all those in its nodes' attributes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def types_in(model: ModelProto) -> dict[str, TypeProto]:
    """The type that ONNX infers for each value, by name. The body of a standard operator may depend on those types."""
    light = ModelProto(ir_version=onnx.IR_VERSION, graph=without_weights(model.graph), functions=model.functions)
    light.opset_import.extend(model.opset_import or [onnx.helper.make_opsetid("", 1)])
    # Whatever is wrong with the model is reported where it is imported or lowered, by name.
    with contextlib.suppress(
        onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError
    ):
        light = onnx.shape_inference.infer_shapes(light)
    types: dict[str, TypeProto] = {}
    for graph in graphs_in(light.graph):
        own = {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
        own |= {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
        for name, type in own.items():
            # Two branches may use one name for different things.
            agrees = types.get(name, type).tensor_type.elem_type == type.tensor_type.elem_type
            types[name] = type if agrees else TypeProto()
    return types


class Functions:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._local = {(function.domain, function.name, function.overload): function for function in model.functions}
        if twice := repeated((function.domain, function.name, function.overload) for function in model.functions):
            raise InputError(f"the model is not valid: its function {twice[0][1]} is defined twice")

    def is_local(self, node: NodeProto) -> bool:
        return (node.domain, node.op_type, node.overload) in self._local

    def body(self, node: NodeProto, opset: int, types: Mapping[str, TypeProto]) -> ModelProto | None:
        """A model that does what a node does. It takes the inputs that the node gives."""
        given = [types.get(name, TypeProto()) for name in node.input]
        function = self._local.get((node.domain, node.op_type, node.overload)) or _standard(node, opset, given)
        if not function:
            return None
        for what, actual_names, formal_names in (
            ("inputs", node.input, function.input),
            ("outputs", node.output, function.output),
        ):
            if any(actual_names[len(formal_names) :]):
                raise InputError(
                    f"the model is not valid: a call of {node.op_type} has {len(actual_names)} {what}, "
                    f"and it has {len(formal_names)}"
                )
        formal = dict(zip(function.input, zip(node.input, given)))
        inputs = [onnx.helper.make_value_info(name, type) for name, (actual, type) in formal.items() if actual]
        outputs = [onnx.ValueInfoProto(name=name) for name, actual in zip(function.output, node.output) if actual]
        graph = onnx.helper.make_graph(function.node, node.op_type, inputs, outputs)
        absent = set(function.input) - {value.name for value in inputs}
        _bind(graph, absent, [*function.attribute_proto, *node.attribute])
        opsets = {entry.domain: entry for entry in (*self._model.opset_import, *function.opset_import)}
        return onnx.helper.make_model(graph, opset_imports=list(opsets.values()), functions=self._model.functions)


def _standard(node: NodeProto, opset: int, types: list[TypeProto]) -> FunctionProto | None:
    domain = "" if node.domain == "ai.onnx" else node.domain
    if not onnx.defs.has(node.op_type, opset, domain):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    # A body may be written in the operators of a later opset than its own.
    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), node.SerializeToString(), [type.SerializeToString() for type in types]
        )
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(max(versions))  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(data)
    function.attribute_proto.extend(
        item.default_value for item in schema.attributes.values() if item.default_value.name
    )
    return function if function.node else None


def _bind(body: GraphProto, absent: set[str], attributes: Iterable[onnx.AttributeProto]) -> None:
    """Put a call's attributes in place of the references to them, and drop the inputs that it leaves out."""
    given = {attribute.name: attribute for attribute in attributes}
    for node in [node for graph in graphs_in(body) for node in graph.node]:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
