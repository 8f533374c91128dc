"""Decide which tensors of a host function lie in the same memory, so that handing one on as another copies nothing.

A tensor is handed on to a write in place, to a loop that starts from it, and from the end of a branch or a loop body.
The two share memory if neither is written while the other is still needed. Otherwise `plan_memory` copies, so a mark
of `in_place` is only a wish, and cannot make a result wrong.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import (
    IF,
    IN_PLACE,
    STOPS,
    WHILE,
    WORDS,
    WRITES_EARLY,
    Function,
    Opaque,
    View,
    in_place_count,
)


class _Source(IntEnum):
    """Where a tensor that is handed on comes from. A copy hurts most where little other work is done."""

    WRITTEN_IN_PLACE = 0
    COMPUTED = 1
    FROM_OUTSIDE = 2


class _Handover(NamedTuple):
    loops: int  # how many loops it is in
    kind: _Source
    source: Tensor
    target: Tensor


class Sharing:
    """Where each tensor of a host function lives (`home`), and which outputs may be written over their inputs."""

    def __init__(self, function: Function) -> None:
        self._inputs, self._returned = set(function.inputs), function.returned()
        self._weights = function.weights
        self._kept_on_failure = set() if WRITES_EARLY in function.attributes else function.updated_inputs()
        self._shares: dict[Tensor, Tensor] = {}
        self._conflicts: defaultdict[Tensor, set[Tensor]] = defaultdict(set)
        self._handovers: list[_Handover] = []
        nodes = [node for node in function.walk() if isinstance(node, Opaque)]
        for node in nodes:
            if node.name == WORDS:
                self._shares[node.results[0]] = node.operands[0].tensor
            for region in node.regions:
                self._shares.update(zip(region.inputs, node.results))  # a loop's values live in its results
        self._visit(function, self._homes(self._returned), 0)
        for handover in sorted(self._handovers, key=lambda handover: (-handover.loops, handover.kind)):
            self._join(self.home(handover.source), self.home(handover.target))

        written = self._homes(result for node in nodes for result in node.results[: in_place_count(node)])
        entering = {(self.home(handover.target), handover.source) for handover in self._handovers}
        # Each output, with its input, that the caller may give the address of that input.
        self.overwrites = [
            (new, old)
            for new, old in function.updates()
            if new in written and (new, old) in entering and not self._in_conflict(old, new)
        ]

    def home(self, tensor: Tensor) -> Tensor:
        """The tensor whose memory this one is in."""
        while tensor in self._shares:
            tensor = self._shares[tensor]
        return tensor

    def _homes(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        return set(map(self.home, tensors)) - self._weights

    def _visit(self, function: Function, live: set[Tensor], loops: int) -> set[Tensor]:
        """Note a function's conflicts and handovers. From the tensors needed after it, return those needed before."""
        for node in reversed(function.nodes):
            assert isinstance(node, Opaque), "a host function computes nothing itself"
            operands = [view.tensor for view in node.operands]
            if node.name in STOPS:  # a call that ends here must leave its inputs as they were
                live = live | self._kept_on_failure
            if node.name == IF:
                branches = (self._visit_region(branch, node, live, loops) for branch in node.regions)
                live = self._homes(operands).union(*branches)
            elif node.name == WHILE:
                test, body = node.regions
                live = live | self._homes([*node.results, *test.captured(), *body.captured()])
                self._visit(test, live | self._homes(test.returned()), loops + 1)
                self._visit_region(body, node, live, loops + 1)
                live = self._hand_on(node.operands, node.results, live, loops, {})
            elif count := in_place_count(node):
                kinds = dict.fromkeys(operands[:count], _Source.WRITTEN_IN_PLACE)
                live = live | self._homes([*operands[count:], *node.results])
                for result in node.results[count:]:
                    self._write(result, live | self._homes(operands))
                live = self._hand_on(node.operands[:count], node.results, live, loops, kinds)
                live.difference_update(node.results[count:])
            elif node.name != WORDS:
                live = live | self._homes([*operands, *node.results])
                for result in node.results:
                    self._write(result, live)
                live.difference_update(node.results)
        return live

    def _visit_region(self, region: Function, parent: Opaque, live: set[Tensor], loops: int) -> set[Tensor]:
        kinds = {
            result: _Source.WRITTEN_IN_PLACE if node.regions or IN_PLACE in node.attributes else _Source.COMPUTED
            for node in region.nodes
            if isinstance(node, Opaque)
            for result in node.results
        }
        return self._visit(region, self._hand_on(region.outputs, parent.results, live, loops, kinds), loops)

    def _hand_on(
        self,
        sources: Sequence[View],
        targets: Sequence[Tensor],
        live: set[Tensor],
        loops: int,
        kinds: dict[Tensor, _Source],
    ) -> set[Tensor]:
        """Note the handover of each source to its target, in turn, and return the tensors needed before them all."""
        for view, target in reversed(list(zip(sources, targets))):
            source = self.home(view.tensor)
            if source is not target:
                self._write(target, live)
                self._handovers.append(_Handover(loops, kinds.get(source, _Source.FROM_OUTSIDE), source, target))
            live = (live - {target}) | self._homes([source])
        return live

    def _write(self, tensor: Tensor, live: set[Tensor]) -> None:
        self._conflicts[tensor] |= live - {tensor}

    def _in_conflict(self, a: Tensor, b: Tensor) -> bool:
        return b in self._homes(self._conflicts[a]) or a in self._homes(self._conflicts[b])

    def _join(self, source: Tensor, target: Tensor) -> None:
        # Memory is set aside when the first of them is written, so no size may be measured between the two.
        sizes_differ = View(source, target.shape).adds_symbols or View(target, source.shape).adds_symbols
        if source is target or source in self._inputs or sizes_differ or self._in_conflict(source, target):
            return
        guest, host = (target, source) if source in self._returned else (source, target)
        self._shares[guest] = host
        self._conflicts[host] |= self._conflicts.pop(guest)
