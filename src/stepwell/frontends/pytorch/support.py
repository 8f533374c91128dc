"""Which nodes of an FX graph can be compiled."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from stepwell.errors import UnsupportedError
from stepwell.frontends.pytorch import nodes, symbolic
from stepwell.frontends.torch_dialect.lowering import LOWERINGS

DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.bool: "i1",
}
# These state what tracing has already established.
IGNORED = ("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")


def has_lowering(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and nodes.operator_name(target) in LOWERINGS


def tensor_obstacle(tensor: torch.Tensor) -> str | None:
    if tensor.dtype not in DTYPES:
        return f"on {str(tensor.dtype).removeprefix('torch.')} tensors"
    if tensor.is_neg():
        return "on lazily negated tensors"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "on sparse or nested tensors"
    return None if tensor.device.type == "cpu" else f"on device {tensor.device}"


def obstacle(node: Node, symbols: Collection[Any]) -> str | None:
    """What keeps an operator from being compiled, given the symbols whose values will be known, or None."""
    name = nodes.operator_name(node.target)
    if not has_lowering(node.target):
        return name
    for value in pytree.tree_leaves([node.args, node.kwargs, nodes.value_of(node)]):
        value = nodes.value_of(value)
        if isinstance(value, complex):
            return f"{name} with a complex number"
        if isinstance(value, torch.Tensor) and (reason := tensor_obstacle(value)):
            return f"{name} {reason}"
    for value in nodes.symbolic_values(node):
        if not all(symbol in symbols for symbol in value.node.expr.free_symbols):
            return f"{name} with a number that depends on data"
        if not symbolic.is_translatable(value):
            return f"{name} with the size {value}"
    reason = _argument_obstacle(name, node)
    return reason and f"{name} {reason}"


def _argument_obstacle(name: str, node: Node) -> str | None:
    given = nodes.arguments(node)
    if name.endswith(("index.Tensor", "index_put")):
        indices = [nodes.value_of(index) for index in given["indices"] if index]
        values = nodes.value_of(given.get("values"))
        fills = len(indices) == 1 and values is not None and statically_known_true(torch.as_tensor(values).numel() == 1)
        return "with a boolean mask" if any(index.element_size() == 1 for index in indices) and not fills else None
    if given.get("sorter") is not None:
        return "with a sorter"
    if name == "aten.as_strided":
        view, owner = nodes.value_of(node), nodes.value_of(nodes.storage_owner(node))
        first = view.storage_offset() - owner.storage_offset()
        last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride()))
        if nodes.memory_order(owner) is None or not statically_known_true((first >= 0) & (last < owner.numel())):
            return "beyond the elements of a dense tensor"
    return None


def describe(node: Node, what: str) -> str:
    line = nodes.source_line(node)
    return f"{what} at {line[0]}:{line[1]}" if line else what


def refuse(obstacles: dict[Node, str], advice: str) -> UnsupportedError:
    listed = dict.fromkeys(describe(node, what) for node, what in obstacles.items())
    return UnsupportedError(
        f"Stepwell cannot compile {'; '.join(listed)}. "
        f"Express it in other operators with the `decompositions` option, or {advice}."
    )
