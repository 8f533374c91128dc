"""Questions about the nodes of a traced FX graph."""

import operator
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true
from torch.utils import _pytree as pytree

from stepwell.runtime.arrays import Bytes
from stepwell.runtime.torch_memory import dense_tensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_DYNAMO_WORDS = re.compile(r"\bL\['\w+'\]|\bgetattr\(|\._modules\b")
_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"


def value_of(node: Any) -> Any:
    """The fake tensor or symbolic number that tracing recorded."""
    return node.meta.get("val") if isinstance(node, Node) else node


def regions(node: Node) -> list[Graph]:
    """The graphs of a `cond` or a `while_loop`. Any other node has none."""
    return [attribute(source).graph for source in node.all_input_nodes if is_graph(source)]


def attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def is_graph(value: Any) -> bool:
    return isinstance(value, Node) and value.op == "get_attr" and isinstance(attribute(value), GraphModule)


def as_tensor(value: Any) -> Any:
    """A traced value as the tensor in which it enters or leaves compiled code. A number's has no dimensions."""
    if isinstance(value, torch.Tensor):
        return value
    kind: Any = value.node.pytype if isinstance(value, SYMBOLIC) else type(value)
    return torch.empty((), dtype=kind, device="meta")


def symbols_in(values: Any) -> list[Any]:
    """The symbols in some numbers and in the shapes of some tensors."""
    numbers = [n for v in pytree.tree_leaves(values) for n in (v.shape if isinstance(v, torch.Tensor) else [v])]
    return sorted({s for n in numbers if isinstance(n, SYMBOLIC) for s in n.node.expr.free_symbols}, key=str)


def is_number(node: Node) -> bool:
    return isinstance(value_of(node), (*SYMBOLIC, int, float))


def operator_name(target: Any) -> str:
    """An operator as the torch dialect spells it, such as "aten.add.Tensor"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removesuffix(".default")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(getattr(target, "__name__", target))


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an operator by name, in the order of its schema, with the defaults filled in."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    return {
        argument.name: node.args[number]
        if number < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for number, argument in enumerate(schema)
    }


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def storage_owner(node: Node) -> Node:
    while is_view(node) and node.all_input_nodes:  # the conjugate of a Python number is a view of nothing
        node = node.all_input_nodes[0]
    return node


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The permutation that makes a tensor contiguous, or None if it has gaps or overlaps."""
    moving = [dim for dim in range(tensor.ndim) if not statically_known_true(tensor.shape[dim] == 1)]
    by_stride = sorted(moving, key=lambda dim: -optimization_hint(tensor.stride()[dim]))
    expected: Any = 1
    for dim in reversed(by_stride):
        if optimization_hint(tensor.stride(dim)) != optimization_hint(expected):
            return None
        expected = expected * tensor.shape[dim]
    remaining = iter(by_stride)
    return tuple(next(remaining) if dim in moving else dim for dim in range(tensor.ndim))


def symbolic_values(node: Node) -> list[Any]:
    """The symbolic numbers among the shapes and the scalar arguments of a node."""
    numbers = []
    for value in pytree.tree_leaves([value_of(part) for part in (node, *node.all_input_nodes)]):
        numbers += list(value.shape) if isinstance(value, torch.Tensor) else [value]
    return [value for value in numbers if isinstance(value, SYMBOLIC)]


def source_line(node: Node) -> tuple[str, int] | None:
    """The innermost line outside PyTorch that the node came from."""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    outside = [frame for frame in frames if not frame[0].startswith((_TORCH_FOLDER, "<eval_with_key>"))]
    return (outside or frames)[-1] if frames else None


def layer_name(node: Node) -> str:
    """The path of the innermost module that made a node, such as "layer4.0.conv2", or "" for the model itself."""
    path, *_ = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("",))
    # Dynamo spells a path as a Python expression, such as `L['self']._modules['layer4'][0]`.
    return ".".join(re.findall(r"[^.\[\]'(), ]+", _DYNAMO_WORDS.sub("", path)))


def is_size_arithmetic(node: Node) -> bool:
    """Whether a node only computes a number from sizes, which its recorded expression already says."""
    if node.target is operator.getitem:
        return False
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return is_number(node) and (not is_operator or operator_name(node.target).startswith("aten.sym_"))


def as_bytes(weight: torch.Tensor, name: str, order: tuple[int, ...] | None = None) -> Bytes:
    """A weight's elements in row-major order, or with its dimensions in `order`, not copied if they already are."""
    dense: torch.Tensor = dense_tensor(weight, name, order, "weight").detach().cpu()
    return dense.reshape(-1).as_strided([weight.numel()], [1]).view(torch.uint8).numpy()
