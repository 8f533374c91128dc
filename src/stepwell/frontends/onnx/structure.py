"""A graph's order and names, the limits on its nesting and size, and a copy of it that leaves out the weights."""

import functools
import heapq
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from stepwell.errors import InputError, UnsupportedError

MOST_INLINE = 64  # the most elements of a constant that stays in the IR, where it may decide a shape
MOST_DEPTH = 30  # the deepest nesting of graphs and function calls together
MOST_NODES = 500_000  # once every function is expanded
_PROSE = ("doc_string", "metadata_props")  # fields that are never read

Name = TypeVar("Name")


def repeated(names: Iterable[Name]) -> list[Name]:
    return [name for name, count in Counter(names).items() if count > 1]


def inputs_of(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """A graph's inputs, without the initializers that may be listed among them."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def _graphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in _graphs(node):
        used = {value.name for value in graph.output}.union(*map(_reads, graph.node))
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        names |= used - own.union(*(inner.output for inner in graph.node))
    return names


def in_order(graph: GraphProto) -> list[NodeProto]:
    """A graph's nodes, each after those that it reads from, and otherwise in their old order."""
    nodes = graph.node
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    given = [*(value.name for value in inputs_of(graph)), *{tensor.name for tensor in graph.initializer}]
    if twice := repeated([*given, *(name for node in nodes for name in node.output if name)]):
        raise InputError(f"the model is not valid: the value {twice[0]!r} is defined twice")
    waits = [{makers[name] for name in _reads(node) if name in makers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for number, sources in enumerate(waits):
        for source in sources:
            readers[source].append(number)
    ready, ordered = [number for number, sources in enumerate(waits) if not sources], []
    while ready:
        number = heapq.heappop(ready)
        ordered.append(nodes[number])
        for reader in readers[number]:
            waits[reader].remove(number)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if stuck := [node for node, sources in zip(nodes, waits) if sources]:
        raise InputError(f"the model is not valid: a cycle of nodes leads to {stuck[0].name or stuck[0].op_type!r}")
    return ordered


def parts_of(message: Message) -> Iterator[Message | str | bytes]:
    """Every message and every name inside a message, at any depth."""
    waiting = [message]
    while waiting:
        message = waiting.pop()
        for name, is_repeated, is_message in _fields_of(message.DESCRIPTOR):
            if is_repeated or message.HasField(name):
                values = getattr(message, name) if is_repeated else [getattr(message, name)]
                if values:
                    yield from values
                    waiting += values if is_message else ()


@functools.cache
def _fields_of(descriptor: Any) -> list[tuple[str, bool, bool]]:
    """The name of each field that holds names or messages, whether it is repeated, and whether it holds messages."""
    kept = (field for field in descriptor.fields if field.name not in _PROSE)
    return [
        (field.name, not field.has_presence, field.type == field.TYPE_MESSAGE)
        for field in kept
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE)
    ]


def check_names(model: ModelProto) -> None:
    """Refuse a model that has a name which is not UTF-8. Protobuf gives such a string as bytes."""
    for part in (model.graph, *model.functions, *model.opset_import):
        if name := next((text for text in parts_of(part) if isinstance(text, bytes)), None):
            raise InputError(f"the model is not valid: the name {name!r} is not UTF-8")


def check_limits(model: ModelProto) -> None:
    """Refuse a recursive function, or too much nesting or too many nodes, without expanding anything."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int] | None] = {}
    too_deep = UnsupportedError(f"the model nests graphs and functions more than {MOST_DEPTH} deep, which is the limit")

    def measure(nodes: Iterable[NodeProto], level: int) -> tuple[int, int]:
        """How many nodes these become once their functions are expanded, and how deeply they nest."""
        if level > MOST_DEPTH:
            raise too_deep
        total = deepest = 0
        for node in nodes:
            parts = [measure(graph.node, level + 1) for graph in _graphs(node)]
            count, depth = 1 + sum(part[0] for part in parts), max((part[1] + 1 for part in parts), default=0)
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = None
                    measured[key] = measure(functions[key].node, level + 1)
                if not (body := measured[key]):
                    raise InputError(f"the model is not valid: its function {node.op_type} is recursive")
                count, depth = count * max(body[0], 1), depth + body[1] + 1  # each node may take the call's graphs
            total, deepest = total + count, max(deepest, depth)
        if level + deepest > MOST_DEPTH:
            raise too_deep
        if total > MOST_NODES:
            raise UnsupportedError(f"the model expands to more than {MOST_NODES} nodes, which is the limit")
        return total, deepest

    measure(model.graph.node, 0)


def without_weights(graph: GraphProto) -> GraphProto:
    """A copy of a graph with its nodes in order, whose large tensors have only their types and shapes."""

    def light(tensor: TensorProto) -> TensorProto:
        if math.prod(tensor.dims) <= MOST_INLINE:
            return tensor
        return TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location="EXTERNAL")

    copy = GraphProto(name=graph.name, input=graph.input, output=graph.output, value_info=graph.value_info)
    copy.initializer.extend(map(light, graph.initializer))
    for node in in_order(graph):
        new = copy.node.add(
            op_type=node.op_type, domain=node.domain, overload=node.overload, input=node.input, output=node.output
        )
        for item in node.attribute:
            if item.HasField("g"):
                item = onnx.helper.make_attribute(item.name, without_weights(item.g))
            elif item.HasField("t"):
                item = onnx.helper.make_attribute(item.name, light(item.t))
            new.attribute.append(item)
    return copy
