"""Which tensors of a host function share their memory, and when each piece of memory is in use."""

from dataclasses import dataclass

from stepwell.ir.expr import Tensor
from stepwell.ir.function import IF, IN_PLACE, MEASURE, WORDS, Function, Node, Opaque


@dataclass
class Span:
    first: int
    last: int
    phase: int  # how often sizes have been measured before its first step


class Lifetimes:
    """A step is an operation, or the start or the end of a branch or a loop."""

    def __init__(self, function: Function) -> None:
        self._shares: dict[Tensor, Tensor] = {}
        self._share(function)
        self._outside = function.returned().union(function.inputs)
        self._phase = self.steps = 0
        self.spans: dict[Tensor, Span] = {}  # of the intermediates that have memory of their own
        self._visit(function)

    def home(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory this one is in."""
        while tensor in self._shares:
            tensor = self._shares[tensor]
        return tensor

    def _share(self, function: Function) -> None:
        for node in function.nodes:
            assert isinstance(node, Opaque), "a host function computes nothing itself"
            if IN_PLACE in node.attributes and node.operands[0].tensor not in function.inputs:
                self._shares[node.operands[0].tensor] = node.results[0]
            if node.name == WORDS:
                self._shares[node.results[0]] = node.operands[0].tensor
            for region in node.regions:
                self._share(region)
                for number, result in enumerate(node.results):
                    if node.name == IF or (region.is_loop_body and self._overwrites(region, number)):
                        self._shares[region.outputs[number].tensor] = result
                self._shares.update(zip(region.inputs, node.results))

    def _overwrites(self, body: Function, number: int) -> bool:
        """Whether a loop has finished with one of its values by the time that it starts to write the next."""
        old, new = body.inputs[number], body.outputs[number].tensor
        start = next(n for n, node in enumerate(body.nodes) if any(self.home(t) is new for t in node.results))
        words = [n.results[0] for n in body.nodes if isinstance(n, Opaque) and n.name == WORDS and old in n.inputs]
        readers = [node for node in body.nodes[start:] if not {old, *words}.isdisjoint(node.inputs)]
        return all(_updates(node, old) for node in readers)

    def _visit(self, function: Function) -> None:
        for node in function.nodes:
            assert isinstance(node, Opaque)
            self._step([*node.inputs, *node.results])
            self._phase += node.name == MEASURE
            if node.regions:
                for region in node.regions:
                    self._visit(region)
                    self._step([view.tensor for view in region.outputs])
                self._step([*node.inputs, *node.results])

    def _step(self, tensors: list[Tensor]) -> None:
        for home in map(self.home, tensors):
            if home not in self._outside:
                self.spans.setdefault(home, Span(self.steps, self.steps, self._phase)).last = self.steps
        self.steps += 1


def _updates(node: Node, tensor: Tensor) -> bool:
    return isinstance(node, Opaque) and IN_PLACE in node.attributes and node.operands[0].tensor is tensor
