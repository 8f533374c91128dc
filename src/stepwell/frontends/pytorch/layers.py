"""Trace only the first of several equal layers, and import it as a function that all of them call.

The first is traced between `enter_layer` and `call_layer`. Each of the others is a `call_layer` alone, on its own
inputs and weights. Neither operator has an implementation, except in `LayerInterpreter`.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from stepwell.frontends.pytorch import nodes
from stepwell.frontends.pytorch.importer import Port, Subgraph
from stepwell.frontends.pytorch.support import does_work
from stepwell.ir.loops.function import LAYER


class UnshareableLayerError(Exception):
    """A layer has a size that depends on data, so it cannot be a function of its own."""


@torch.library.custom_op("stepwell::enter_layer", mutates_args=())
def enter_layer(name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Give the inputs for the first call of a layer, which is the one that is traced."""
    raise NotImplementedError


@torch.library.custom_op("stepwell::call_layer", mutates_args=())
def call_layer(name: str, operands: Sequence[Tensor], like: Sequence[Tensor], updated: Sequence[int]) -> list[Tensor]:
    """Give a layer's results, for its inputs and then its weights. `like` are those that were traced.

    The last results are new values of the operands whose numbers are in `updated`.
    """
    raise NotImplementedError


enter_layer.register_fake(lambda name, inputs: [tensor.new_empty(tensor.shape) for tensor in inputs])
call_layer.register_fake(lambda name, operands, like, updated: [tensor.new_empty(tensor.shape) for tensor in like])
ENTER_LAYER, CALL_LAYER = torch.ops.stepwell.enter_layer.default, torch.ops.stepwell.call_layer.default


def cut_layers(
    graph: Graph, weights: Collection[Node], symbols: Collection[Any]
) -> tuple[dict[str, Subgraph], set[Node]]:
    """Return each layer by name, and the nodes that now belong to those and not to `main`.

    Each call is left with just the operands that its layer reads. `symbols` are those that the caller gives.
    """
    layers, taken = {}, set()
    for start in graph.find_nodes(op="call_function", target=ENTER_LAYER):
        name = str(start.args[0])
        calls = [call for call in graph.find_nodes(op="call_function", target=CALL_LAYER) if call.args[0] == name]
        region = _region(start)
        if not set(symbols).issuperset(nodes.symbols_in([nodes.value_of(node) for node in region])):
            raise UnshareableLayerError
        layers[name] = _cut(start, region, calls, weights)
        taken.update(region)
    return layers, taken


def _region(start: Node) -> list[Node]:
    """The nodes from an `enter_layer` up to the first call of its layer."""
    following = itertools.dropwhile(lambda node: node is not start, start.graph.nodes)
    return list(itertools.takewhile(lambda node: node.target is not CALL_LAYER, following))


def _cut(start: Node, region: list[Node], calls: list[Node], weights: Collection[Node]) -> Subgraph:
    entered = {node.args[1]: node for node in start.users}
    body = [node for node in region if node is not start and node not in start.users and does_work(node)]
    arguments: list[Any] = [call.args for call in calls]
    _, traced, outputs, updated = arguments[0]
    read = dict.fromkeys([*(source for node in body for source in _tensor_sources(node)), *outputs])
    # Each tensor that the layer reads from outside, with what stands in its place in each call.
    places = {entered.get(number, node): number for number, node in enumerate(traced)}
    passed = {
        node: [each[1][places[node]] if node in places else node for each in arguments]
        for node in read
        if node not in set(body)
    }
    # What follows from the sizes alone, as a causal mask does, is computed again inside, where it can be fused.
    aliases: dict[Node, Node] = {}
    recomputed: dict[Node, None] = {}
    for node, (first, *others) in list(passed.items()):
        if all(other is first for other in others) and (ancestors := _ancestors_from_sizes(first)):
            aliases[node] = first
            recomputed.update(ancestors)
            del passed[node]
    fixed = [node for node, given in passed.items() if all(each in weights for each in given)]
    changing = [node for node in passed if node not in fixed]
    for number, call in enumerate(calls):
        call.args = (call.args[0], [passed[node][number] for node in (*changing, *fixed)], [], [])
    for node in body:
        for alias in aliases.keys() & node.all_input_nodes:
            node.replace_input_with(alias, aliases[alias])
    olds = enumerate((entered.get(number) for number in updated), len(outputs) - len(updated))
    return Subgraph(
        list(map(Port, changing)),
        list(map(Port, fixed)),
        [*recomputed, *body],
        [Port(aliases.get(node, node)) for node in outputs],
        updates=[(number, changing.index(old)) for number, old in olds if old in changing],
        marks=[LAYER],
    )


def _tensor_sources(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if source.op == "placeholder" or does_work(source)]


def _ancestors_from_sizes(node: Node) -> dict[Node, None]:
    """A node after all that it is computed from, or nothing if any of those is an input or a weight."""
    if node.op == "placeholder" or node.target in (ENTER_LAYER, CALL_LAYER):
        return {}
    ancestors: dict[Node, None] = {}
    for source in _tensor_sources(node):
        if not (own := _ancestors_from_sizes(source)):
            return {}
        ancestors |= own
    return ancestors | {node: None}


class LayerInterpreter(Interpreter):
    """Runs a graph whose layers have not been cut out yet, and each later call of a layer on the first one's nodes."""

    def __init__(self, module: GraphModule, graph: Graph) -> None:
        super().__init__(module, graph=graph)
        self._regions = {
            start.args[0]: _region(start) for start in graph.find_nodes(op="call_function", target=ENTER_LAYER)
        }
        needed = {source for region in self._regions.values() for node in region for source in node.all_input_nodes}
        for dropped in self.user_to_last_uses.values():
            dropped[:] = [node for node in dropped if node not in needed]

    def run_node(self, node: Node) -> Any:
        if node.target is ENTER_LAYER:
            return self.fetch_args_kwargs_from_env(node)[0][1]
        if node.target is not CALL_LAYER:
            return super().run_node(node)
        name, operands, *_ = self.fetch_args_kwargs_from_env(node)[0]
        start, *body = self._regions[name]
        first: Any = body[-1].next
        _, parameters, returned, *_ = first.args
        if node is first:
            return [self.env[result] for result in returned]
        outer, self.env = self.env, self.env | dict(zip(parameters, operands)) | {start: operands}
        for inner in body:
            self.env[inner] = super().run_node(inner)
        results, self.env = [self.env[result] for result in returned], outer
        return results
