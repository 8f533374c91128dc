"""Replace each call of a layer by the layer's launches, and do the same for its weight-only work in `prepare`.

%a = stepwell.call @layer_0(%x, %w0)        %a = stepwell.launch @contraction_0(%x, %packed0)
%b = stepwell.call @layer_0(%a, %w1)        %b = stepwell.launch @contraction_0(%a, %packed1)

Until here a model's equal layers are one function, on which every pass has worked once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_mlir import ir

from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import (
    CALL,
    CHECK,
    CONTENTS,
    KEPT,
    LAUNCH,
    Function,
    Node,
    Opaque,
    View,
    prepare_name,
    renamed_views,
)
from stepwell.ir.loops.reader import read
from stepwell.ir.loops.rewriting import hosts, layers, replace_function
from stepwell.ir.mlir.context import name_of


def inline_layers(module: ir.Module) -> None:
    if not layers(module):
        return
    by_name = {name_of(func): read(func) for func in (*hosts(module), *layers(module))}
    _Inliner(by_name).run()
    for func in hosts(module):
        replace_function(func, [by_name[name_of(func)]])
    for func in layers(module):
        func.erase()


class _Inliner:
    def __init__(self, by_name: dict[str, Function]) -> None:
        self._by_name, self._main, self._prepare = by_name, by_name["main"], by_name.get("prepare")
        self._contents = _contents(self._main)
        self._from_sizes: dict[object, Opaque] = {}  # the launches that read no tensor, which all layers can share
        self._checked: set[Tensor] = set()  # a GPU would wait again for each repeated check

    def run(self) -> None:
        main, calling = self._main, self._main.nodes
        renamed: dict[Tensor, Tensor] = {}
        main.nodes = []
        for node in calling:
            if isinstance(node, Opaque) and node.name == CALL:
                operands = [view.tensor for view in renamed_views(node.operands, renamed)]
                renamed.update(zip(node.results, self._call(node.attributes["callee"].value, operands)))
            else:
                main.nodes.append(_copied(node, renamed))
        main.outputs = renamed_views(main.outputs, renamed)
        if self._prepare:
            self._drop_unused_weights()

    def _call(self, name: str, operands: list[Tensor]) -> list[Tensor]:
        """Append a layer's launches to `main`, and return the layer's results."""
        layer = self._by_name[name]
        if self._prepare:
            count = len(layer.inputs) - len(layer.weights)
            operands = [*operands[:count], *self._prepared(layer, operands[count:], self._prepare)]
        renamed = dict(zip(layer.inputs, operands))
        for node in layer.nodes:
            copy = _copied(node, renamed)
            if copy.name == LAUNCH and not copy.operands and layer.returned().isdisjoint(node.results):
                first = self._from_sizes.setdefault((copy.attributes["kernel"].value, copy.sizes), copy)
                if first is not copy:
                    renamed.update(zip(node.results, first.results))
                    continue
            if copy.name == CHECK:
                if copy.operands[0].tensor in self._checked:
                    continue
                self._checked.add(copy.operands[0].tensor)
            self._main.nodes.append(copy)
        return [renamed[view.tensor] for view in layer.outputs]

    def _prepared(self, layer: Function, weights: list[Tensor], prepare: Function) -> list[Tensor]:
        """Prepare one call's weights, and return the inputs of `main` that the layer then takes as its weights."""
        own = self._by_name[prepare_name(layer.name)]
        sources = [self._contents[weight]["source"] for weight in weights]
        renamed = {tensor: prepare.inputs[number] for tensor, number in zip(own.inputs, sources)}
        prepare.nodes += [_copied(node, renamed) for node in own.nodes]
        prepare.outputs += renamed_views(own.outputs, renamed)
        prepared = [Tensor(view.tensor.type, view.shape) for view in own.outputs]
        self._main.inputs += prepared
        self._main.weights.update(prepared)
        taken = [*(weights[number.value] for number in layer.attributes[KEPT]), *prepared]
        for tensor, content in zip(taken, _contents(layer).values()):
            self._contents[tensor] = content | {"source": sources[content["source"]]}
        return taken

    def _drop_unused_weights(self) -> None:
        """Stop `main` from taking the source's weights that it only passed on to be prepared."""
        main = self._main
        read_here = main.returned().union(*(node.inputs for node in main.nodes))
        kept = dict(zip(self._contents, (number.value for number in main.attributes[KEPT])))
        main.inputs = [tensor for tensor in main.inputs if tensor in read_here or tensor not in kept]
        main.attributes[KEPT] = [number for tensor, number in kept.items() if tensor in read_here]
        main.attributes[CONTENTS] = [self._contents[tensor] for tensor in main.inputs if tensor in main.weights]


def _contents(function: Function) -> dict[Tensor, dict[str, Any]]:
    """Each weight that a function takes, with its item of `CONTENTS`. There are none at `opt_level=0`."""
    weights = (tensor for tensor in function.inputs if tensor in function.weights)
    items = function.attributes.get(CONTENTS, ())
    return {tensor: {entry.name: entry.attr.value for entry in item} for tensor, item in zip(weights, items)}


def _copied(node: Node, renamed: dict[Tensor, Tensor]) -> Opaque:
    """Copy an operation of a host function, with new tensors for all that it makes. Those are added to `renamed`."""
    assert isinstance(node, Opaque), "a host function computes nothing itself"

    def fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
        renamed.update((tensor, Tensor(tensor.type, tensor.shape)) for tensor in tensors)
        return [renamed[tensor] for tensor in tensors]

    def copied_region(region: Function) -> Function:
        inputs = fresh(region.inputs)
        nodes: list[Node] = [_copied(inner, renamed) for inner in region.nodes]
        return replace(region, inputs=inputs, nodes=nodes, outputs=renamed_views(region.outputs, renamed))

    operands: tuple[View, ...] = tuple(renamed_views(node.operands, renamed))
    regions = tuple(map(copied_region, node.regions))
    return replace(node, operands=operands, regions=regions, results=tuple(fresh(node.results)))
