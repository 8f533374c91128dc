"""Which nodes of an FX graph can be compiled."""

import itertools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from stepwell.errors import UnsupportedError
from stepwell.frontends.pytorch import nodes, symbolic
from stepwell.frontends.pytorch.dropout import DRAW_KEY
from stepwell.frontends.pytorch.random_operators import SAMPLING
from stepwell.to_linalg.torch import COMPLEX_LOWERINGS, LOWERINGS
from stepwell.to_linalg.torch.random_operators import RANDOM_OPERATORS

HOST = torch.device("cpu")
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
    torch.complex32: "c32",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
# These operators only state what tracing has already established.
_IGNORED = ("aten._assert_tensor_metadata", "aten.sym_constrain_range", "aten.sym_constrain_range_for_size")
# The sizes of these operators' results depend on data, and so may be new symbols.
_MEASURING = """
    aten._local_scalar_dense aten._unique2 aten.bincount aten.index.Tensor aten.masked_select aten.nonzero
    aten.repeat_interleave.Tensor aten.slice.Tensor aten.unique_consecutive higher_order.cond higher_order.while_loop
    torchvision.nms
""".split()


def has_lowering(target: Any) -> bool:
    name = isinstance(target, torch._ops.OperatorBase) and nodes.operator_name(target)
    return name in LOWERINGS or name in COMPLEX_LOWERINGS


def _is_complex(value: Any) -> bool:
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


def is_random(node: Node) -> bool:
    """Whether a node draws random numbers. PyTorch's own tag is also on every attention, for its dropout."""
    return node.target in SAMPLING or nodes.operator_name(node.target) in RANDOM_OPERATORS


def does_work(node: Node) -> bool:
    name = nodes.operator_name(node.target)
    if node.op != "call_function" or nodes.is_size_arithmetic(node) or name in _IGNORED:
        return False
    return name != "aten._assert_scalar" or not _is_about_layout(node)


def _is_about_layout(node: Node) -> bool:
    """Whether an assertion is about a storage offset, which means nothing in compiled code."""
    sources = filter(nodes.is_size_arithmetic, node.all_input_nodes)
    return "sym_storage_offset" in str(node.target) or any(map(_is_about_layout, sources))


def tensor_obstacle(tensor: torch.Tensor) -> str | None:
    if tensor.dtype not in DTYPES:
        return f"on {str(tensor.dtype).removeprefix('torch.')} tensors"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "on sparse or nested tensors"
    return None if tensor.device.type in ("cpu", "cuda") else f"on device {tensor.device}"


def device_obstacle(node: Node, device: torch.device) -> str | None:
    """Name an operator that touches a device which a segment on `device` cannot reach, or return None.

    A segment on a GPU also takes and gives tensors of the CPU, which each call copies.
    """
    values = pytree.tree_leaves([nodes.value_of(part) for part in (node, *node.all_input_nodes)])
    others = (v.device for v in values if isinstance(v, torch.Tensor) and v.device not in (device, HOST))
    return next((f"{nodes.operator_name(node.target)} on device {other}" for other in others), None)


def obstacle(node: Node, symbols: Collection[Any]) -> str | None:
    """What keeps an operator from being compiled, given the symbols whose values will be known, or None."""
    name, result = nodes.operator_name(node.target), nodes.value_of(node)
    if not has_lowering(node.target):
        return "a random mask" if node.target is DRAW_KEY else name
    given = [nodes.value_of(value) for value in pytree.tree_leaves([node.args, node.kwargs])]
    values = [*given, *pytree.tree_leaves(result)]
    is_complex = any(map(_is_complex, values))
    if name not in (COMPLEX_LOWERINGS if is_complex else LOWERINGS):
        return f"{name} on {'complex' if is_complex else 'real'} numbers"
    for value in values:
        if isinstance(value, torch.Generator):
            return f"{name} with a generator"
        if isinstance(value, int) and not symbolic.fits_64_bits(value):
            return f"{name} with the integer {value}, which is beyond int64"
        if isinstance(value, torch.Tensor) and (reason := tensor_obstacle(value)):
            return f"{name} {reason}"
    if not set(symbols).issuperset(nodes.symbols_in(given if name in _MEASURING else [given, result])):
        return f"{name} with a number that depends on data"
    for value in nodes.symbolic_values(node):
        if not symbolic.is_translatable(value) and not (value is result and name in _MEASURING):
            return f"{name} with the size {value}"
    if graphs := nodes.regions(node):
        return next(filter(None, (_region_obstacle(graph, symbols) for graph in graphs)), None)
    reason = _argument_obstacle(name, node)
    return reason and f"{name} {reason}"


def sizes_in_regions(node: Node) -> list[Any]:
    """The symbolic sizes inside a branch or a loop. Other numbers that it reads from tensors need not be measured."""
    inner = [each for graph in nodes.regions(node) for each in graph.nodes if does_work(each)]
    values = (size for each in inner for value in _sizes(each) for size in getattr(value, "shape", [value]))
    return [
        *(size for size in values if isinstance(size, torch.SymInt)),
        *itertools.chain(*map(sizes_in_regions, inner)),
    ]


def _sizes(node: Node) -> list[Any]:
    """The tensors that an operator gives, and those of its arguments that its lowering needs as sizes."""
    tensors = [value for value in pytree.tree_leaves(nodes.value_of(node)) if isinstance(value, torch.Tensor)]
    if not isinstance(node.target, torch._ops.OpOverload):
        return tensors
    free = ("start", "end", "index") if f"{nodes.operator_name(node.target)}.with_data" in LOWERINGS else ()
    sizes = [
        value
        for (name, value), argument in zip(nodes.arguments(node).items(), node.target._schema.arguments)
        if "int" in str(argument.type) and name not in free
    ]
    return [*tensors, *map(nodes.value_of, pytree.tree_leaves(sizes))]


def _region_obstacle(graph: Graph, symbols: Collection[Any]) -> str | None:
    known = set(symbols)
    for node in graph.nodes:
        if node.op == "get_attr" and not nodes.is_graph(node):
            return "a tensor that is made from Python data inside a branch or a loop"
        if is_random(node):
            return f"{nodes.operator_name(node.target)} inside a branch or a loop"
        if does_work(node) and node.target is not operator.getitem and (reason := obstacle(node, known)):
            return reason
        if node.op == "placeholder" or does_work(node):
            known.update(nodes.symbols_in(nodes.value_of(node)))
    return None


def _argument_obstacle(name: str, node: Node) -> str | None:
    given = nodes.arguments(node)
    if name.endswith(("index.Tensor", "index_put")):
        indices = [nodes.value_of(index) for index in given["indices"] if index]
        return "with a mask of no dimensions" if any(i.element_size() == 1 and not i.ndim for i in indices) else None
    if name == "aten.masked_select":  # PyTorch bounds its size by the tensor's, as if the mask could not be larger
        own, mask = (nodes.value_of(given[part]).shape for part in ("self", "mask"))
        pairs = itertools.zip_longest(own[::-1], mask[::-1], fillvalue=1)
        if any(statically_known_true(a == 1) and not statically_known_true(b == 1) for a, b in pairs):
            return "of a tensor that is broadcast to its mask"
    if name == "aten.unique_consecutive" and given["dim"] is not None:
        return "along a dimension"
    if name == "aten._grouped_mm" and given["offs"] is None:
        return "without offsets"
    if name == "aten.linalg_lu_factor_ex" and not given["pivot"]:
        return "without pivoting"
    if given.get("pin_memory") and _is_returned(node):  # no caller sees whether an intermediate is pinned
        return "in pinned memory"
    if given.get("sorter") is not None:
        return "with a sorter"
    if name == "aten.as_strided":
        view, owner = nodes.value_of(node), nodes.value_of(nodes.storage_owner(node))
        if (view.dtype, view.is_conj(), view.is_neg()) != (owner.dtype, owner.is_conj(), owner.is_neg()):
            return "of a conjugate, or of a view as another type"
        first = view.storage_offset() - owner.storage_offset()
        last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride()))
        if nodes.memory_order(owner) is None or not statically_known_true((first >= 0) & (last < owner.numel())):
            return "beyond the elements of a dense tensor"
    return None


def _is_returned(node: Node) -> bool:
    """Whether a node's tensor, or a view of it, is a result of its graph."""
    return any(nodes.storage_owner(result) is node for result in node.graph.output_node().all_input_nodes)


def describe(node: Node, what: str) -> str:
    line = nodes.source_line(node)
    return f"{what} at {line[0]}:{line[1]}" if line else what


def refuse(obstacles: dict[Node, str], advice: str) -> UnsupportedError:
    listed = dict.fromkeys(describe(node, what) for node, what in obstacles.items())
    return UnsupportedError(
        f"Stepwell cannot compile {'; '.join(listed)}. "
        f"Express it in other operators with the `decompositions` option, or {advice}."
    )
