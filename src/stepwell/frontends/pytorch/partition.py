"""Cut an FX graph into segments that are compiled, and the operators between them that run in PyTorch.

Views belong to neither. Each side makes those that it needs, so that a result that is a view stays one.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._sympy.symbol import SymT, symbol_is_type

from stepwell.errors import RunError
from stepwell.frontends.pytorch import nodes, support
from stepwell.frontends.pytorch.dropout import DRAW_KEY
from stepwell.frontends.pytorch.importer import Ranges, ranges_in
from stepwell.frontends.pytorch.support import HOST


@dataclass(eq=False)
class Segment:
    device: torch.device
    body: list[Node] = field(default_factory=list)
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    symbols: Ranges = field(default_factory=dict)
    measured: Ranges = field(default_factory=dict)  # the symbols that it computes from data
    updates: dict[Node, Node] = field(default_factory=dict)  # for an output, the input that it may be written over


# These compute nothing that is worth compiling, so they run in PyTorch without being obstacles.
_IN_PYTORCH = (DRAW_KEY, torch.ops.aten._local_scalar_dense.default, torch.ops.aten._linalg_check_errors.default)
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.copy.default)
MOST_COPIED_BYTES = 1 << 20  # which reach a GPU in about the time of a few of PyTorch's operators
_ASSERT = torch.ops.aten._assert_scalar.default


def _within(number: int, low: float, high: float) -> int:
    """Return a size that was computed from data, after checking that it is in the range that tracing learnt for it.

    Compiled code relies on that range, and Dynamo guards only those of inputs.
    """
    if not low <= number <= high:
        raise RunError(f"a size that was computed from data is {number}, but the model needs it in [{low}, {high}]")
    return number


class Partition:
    def __init__(self, module: GraphModule, device: torch.device = HOST, updates: Mapping[Node, Node] = {}) -> None:
        """Place each node. `updates` maps the new value of each input that may be overwritten to that input."""
        self._module, self._device, self._updates = module, device, updates
        self.obstacles: dict[Node, str] = {}
        self._sources: dict[Any, tuple[Node, int | None]] = {}  # the number or the dimension that gives each symbol
        # Segments run in even phases, and PyTorch in odd ones. A node joins the earliest that its operands allow.
        self._phase: dict[Node, int] = {}
        self._compiled: dict[Node, None] = {}
        self._in_pytorch: list[Node] = []
        self._order = {node: number for number, node in enumerate(module.graph.nodes)}
        for node in module.graph.nodes:
            self._place(node)

    def _place(self, node: Node) -> None:
        if node.op == "get_attr" and isinstance(value := nodes.attribute(node), torch.Tensor):
            node.meta.setdefault("val", value)
        after = max((self._phase[source] for source in node.all_input_nodes), default=-1)
        self._phase[node] = after
        if node.op == "placeholder":
            self._offer_symbols(node)
        if not support.does_work(node):
            return
        if node.target is operator.getitem:
            if node.all_input_nodes[0] in self._compiled:
                self._compiled[node] = None
            self._offer_symbols(node)
        elif (obstacle := self._obstacle(node)) or self._stays_in_pytorch(node):
            if obstacle and node.target is not _ASSERT and not self._stays_in_pytorch(node):
                self.obstacles[node] = obstacle
            # In their original order, since some draw random numbers or have other effects.
            self._phase[node] = max(after | 1, self._phase[self._in_pytorch[-1]] if self._in_pytorch else -1)
            self._in_pytorch.append(node)
            self._offer_symbols(node)
        else:
            tensors = [source for source in node.all_input_nodes if not nodes.is_number(source)]
            sources = [self._sources[symbol][0] for symbol in ranges_in([node]) if symbol in self._sources]
            after = max((self._phase[source] for source in (*tensors, *sources)), default=-1)
            # The new value of an input must leave a segment in that input's shape, to be written over it.
            if nodes.is_view(node) and not (node in self._updates and nodes.storage_owner(node) in self._compiled):
                self._phase[node] = max(after, self._phase[node])
            else:
                self._phase[node] = after + after % 2
                self._compiled[node] = None
            self._offer_symbols(node)

    def _obstacle(self, node: Node) -> str | None:
        if reason := support.obstacle(node, self._sources) or support.device_obstacle(node, self._device):
            return reason
        # An operator may read little of such a tensor, as of an embedding that is kept on the CPU.
        if not nodes.is_view(node) and node.target not in _COPIES and any(map(self._is_far, node.all_input_nodes)):
            return f"{nodes.operator_name(node.target)} of a large tensor on device cpu"
        return None

    def _is_far(self, node: Node) -> bool:
        """Whether a value is a large tensor in the CPU's memory, which a segment on a GPU would copy in each call."""
        tensor = nodes.value_of(node)
        if self._device == HOST or not isinstance(tensor, torch.Tensor) or tensor.device != HOST:
            return False
        is_large = optimization_hint(tensor.numel()) * tensor.element_size() > MOST_COPIED_BYTES
        return is_large and nodes.storage_owner(node) not in self._compiled

    def _stays_in_pytorch(self, node: Node) -> bool:
        """Whether a node runs in PyTorch by design, without being an obstacle.

        Tracing takes an assertion for a fact, so only PyTorch can test one about a number that PyTorch computes.
        Random numbers come from PyTorch's generator, so that a seed gives eager's.
        """
        if node.target is _ASSERT:
            return any(map(self._from_pytorch, node.all_input_nodes))
        target = node.args[1] if node.target is torch.ops.higher_order.with_effects else node.target
        return target in _IN_PYTORCH or support.is_random(node)

    def _from_pytorch(self, node: Node) -> bool:
        if node in self._in_pytorch:
            return True
        is_derived = node.target is operator.getitem or nodes.is_size_arithmetic(node)
        return is_derived and any(map(self._from_pytorch, node.all_input_nodes))

    def _offer_symbols(self, node: Node) -> None:
        value = nodes.value_of(node)
        for dim, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self._sources.setdefault(size.node.expr, (node, dim))

    def _is_free_view(self, node: Node) -> bool:
        """Whether a segment that reads a view makes it itself. That of a far tensor is cut first, and then copied."""
        is_unplaced = nodes.is_view(node) and node not in self.obstacles and node not in self._compiled
        return is_unplaced and not self._is_far(nodes.storage_owner(node))

    def _segments(self) -> dict[int, Segment]:
        segments: dict[int, Segment] = {}
        for node in self._compiled:
            segments.setdefault(self._phase[node], Segment(self._device)).body.append(node)
        for segment in segments.values():
            inside, pending, inputs = set(segment.body), list(segment.body), set()
            while pending:
                for source in pending.pop().all_input_nodes:
                    if source in inside or nodes.is_number(source) or nodes.is_graph(source):
                        continue
                    if self._is_free_view(source) and source.target is not operator.getitem:
                        inside.add(source)
                        pending.append(source)
                    else:
                        inputs.add(source)
            segment.body, segment.inputs = (sorted(part, key=self._order.__getitem__) for part in (inside, inputs))
            for symbol, bounds in ranges_in(segment.body).items():
                is_own = symbol not in self._sources or self._sources[symbol][0] in inside
                (segment.measured if is_own else segment.symbols)[symbol] = bounds
        # Any later step might read an input's old value, or fail after the input has changed.
        last = max([*segments, *(self._phase[node] for node in self._in_pytorch)], default=0)
        if last in segments:
            segments[last].updates = dict(self._updates)
        return segments

    def stitch(self, compile_segment: Callable[[Segment], Callable[..., Any]]) -> GraphModule:
        """Build a module that does what the original does, by calling compiled segments between PyTorch's operators.

        `compile_segment` returns a function that takes a segment's symbols and then its inputs.
        """
        segments = self._segments()
        end = self._module.graph.output_node()
        needed = [end, *self._in_pytorch, *(node for segment in segments.values() for node in segment.inputs)]
        needed += [self._sources[symbol][0] for segment in segments.values() for symbol in segment.symbols]
        seen: set[Node] = set()
        while needed:
            node = needed.pop()
            if node not in seen:
                seen.add(node)
                needed += node.all_input_nodes if node not in self._compiled else []
        for node in self._compiled:
            if node in seen:
                segments[self._phase[node]].outputs.append(node)

        graph = Graph()
        copies = {node: graph.node_copy(node) for node in self._module.graph.find_nodes(op="placeholder")}

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        def size(symbol: Any, bounds: tuple[float, float]) -> Node:
            node, dim = self._sources[symbol]
            value = copy(node) if dim is None else graph.call_method("size", (copy(node), dim))
            return value if symbol_is_type(symbol, SymT.SIZE) else graph.call_function(_within, (value, *bounds))

        steps: list[tuple[int, Node | Segment]] = [
            *((self._phase[node], node) for node in self._in_pytorch),
            *segments.items(),
        ]
        for phase, step in sorted(steps, key=lambda pair: pair[0]):
            if isinstance(step, Node):
                copy(step)
                continue
            sizes = [size(symbol, bounds) for symbol, bounds in step.symbols.items()]
            setattr(self._module, f"segment_{phase}", compile_segment(step))
            call = graph.call_function(
                operator.call, (graph.get_attr(f"segment_{phase}"), *sizes, *map(copy, step.inputs))
            )
            for number, node in enumerate(step.outputs):
                result = graph.call_function(operator.getitem, (call, number))
                copies[node] = graph.call_method("item", (result,)) if nodes.is_number(node) else result
        copy(end)
        return GraphModule(self._module, graph)
