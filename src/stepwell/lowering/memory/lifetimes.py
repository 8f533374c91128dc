"""When each piece of a host function's memory is in use."""

from dataclasses import dataclass

from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import MEASURE, Function, Opaque, measured_by
from stepwell.ir.loops.poly import Atom
from stepwell.lowering.memory.sharing import Sharing


@dataclass
class Span:
    first: int
    last: int
    phase: int  # how often sizes have been measured before it is first written


class Lifetimes:
    """The steps during which each intermediate tensor needs its memory.

    A step is an operation, or the start or the end of a branch or a loop.
    """

    def __init__(self, function: Function) -> None:
        sharing = Sharing(function)
        self.home, self.overwrites = sharing.home, sharing.overwrites
        self._outside = function.returned().union(function.inputs)
        self._phase = self.steps = 0
        self.spans: dict[Tensor, Span] = {}  # of the intermediates that have memory of their own
        self._known_from: dict[Atom, int] = {}  # for a symbol, the phase after its last measurement
        self._visit(function)
        # The result of a branch is set aside as the branch starts, but may have a size that is measured inside it.
        for tensor, span in self.spans.items():
            span.phase = max([span.phase, *(self._known_from.get(atom, 0) for atom in poly.variables(tensor.count))])

    def _visit(self, function: Function) -> None:
        for node in function.nodes:
            assert isinstance(node, Opaque)
            self._step([*node.inputs, *node.results])
            if node.name == MEASURE:
                self._phase += 1
                self._known_from.update(dict.fromkeys(measured_by(node), self._phase))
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
