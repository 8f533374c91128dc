"""Recognise `LogSoftmax` where an exporter has spelled it out, since in parts it rounds a likely class's result to 0.

shifted = Sub(x, ReduceMax(x))
y = Sub(shifted, Log(ReduceSum(Exp(shifted))))          y = LogSoftmax(x)
"""

from collections.abc import Sequence

import onnx
from onnx import GraphProto, NodeProto, TensorProto

SINCE_OPSET = 13  # before it, the operator takes all the dimensions from its axis on


def with_log_softmax(graph: GraphProto, nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes, with a `LogSoftmax` for each one that is spelled out.

    Its parts stay, and are dropped later if nothing else reads them.
    """
    makers = {name: node for node in nodes for name in node.output if node.domain in ("", "ai.onnx")}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {
        name: node.attribute[0].t for name, node in makers.items() if node.op_type == "Constant" and node.attribute
    }

    def made(name: str, *kinds: str) -> NodeProto | None:
        """The last of a chain of operators that leads back from a value through first inputs."""
        node = None
        for kind in kinds:
            if (node := makers.get(name)) is None or node.op_type != kind or not node.input:
                return None
            name = node.input[0]
        return node

    def axis_of(reduction: NodeProto) -> int | None:
        given = {attribute.name: attribute for attribute in reduction.attribute}
        axes = list(given["axes"].ints) if "axes" in given else _single(stored.get(reduction.input[-1]))
        return axes[0] if len(axes) == 1 and ("keepdims" not in given or given["keepdims"].i) else None

    def recomposed(node: NodeProto) -> NodeProto:
        if len(node.output) != 1 or made(node.output[0], "Sub") is not node or len(node.input) != 2:
            return node
        shift, total = made(node.input[0], "Sub"), made(node.input[1], "Log", "ReduceSum")
        if not shift or not total or not (peak := made(shift.input[-1], "ReduceMax")):
            return node
        exponential, axis = made(total.input[0], "Exp"), axis_of(total)
        if not exponential or (exponential.input[0], peak.input[0]) != (node.input[0], shift.input[0]):
            return node
        if axis is None or axis != axis_of(peak):
            return node
        return onnx.helper.make_node("LogSoftmax", shift.input[:1], node.output, node.name, axis=axis)

    return list(map(recomposed, nodes))


def _single(tensor: TensorProto | None) -> list[int]:
    if tensor is None or tensor.data_type != TensorProto.INT64 or list(tensor.dims) != [1]:
        return []
    return [int.from_bytes(tensor.raw_data, "little", signed=True)] if tensor.raw_data else list(tensor.int64_data)
