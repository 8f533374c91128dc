"""Launch on an accelerator each contraction that it takes, with as much of what follows as it can apply.

%y = relu(contraction(%x, %w) + %b)        %t = launch @kernel(copy(%x), copy(%w), copy(%b)) {device = ...}
                                           %y = view(%t)

The copies give the layouts of `device_kernel`. They are dropped, fused or hoisted like any other operation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch_mlir import ir

from stepwell.graph.accelerator import Accelerator, offer
from stepwell.graph.device_kernel import device_kernel
from stepwell.graph.initial_value import add_initial_value, starts_from_zero
from stepwell.graph.inline import inline
from stepwell.graph.outline import Outliner
from stepwell.graph.simplify import simplify
from stepwell.ir.analysis.contraction import Contraction
from stepwell.ir.analysis.epilogue import Step, steps_of
from stepwell.ir.loops import poly
from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import Function, Generic, Node, View, regions_of
from stepwell.ir.loops.nest import Nest, with_epilogue
from stepwell.ir.mlir.context import fused, with_note

MOST_FOLLOWERS = 24  # a bias, a norm, and an activation that is spelled out operation by operation


def offload(main: Function, module: ir.Module, accelerator: Accelerator) -> None:
    """Launch on the accelerator each contraction that it takes, in branches and loops too.

    This shares the earlier passes' reading of `main`. Writing it in between would expand each bias that a contraction
    starts from into a whole tensor, which no accelerator's epilogue could then take.
    """
    outliner = Outliner(module, accelerator.device, is_beside=True)

    def visit(function: Function) -> None:
        weight_only = function.weight_only()
        for region in (region for node in function.nodes for region in regions_of(node)):
            region.weights = weight_only.intersection(region.captured())
            visit(region)
        _Placer(function, accelerator, outliner).place()
        simplify(function)  # which folds the new copies into their readers

    visit(main)


@dataclass(frozen=True)
class _Choice:
    contraction: Contraction
    steps: list[Step]
    last: Generic  # the operation whose result the kernel gives
    location: object


class _Placer:
    def __init__(self, function: Function, accelerator: Accelerator, outliner: Outliner) -> None:
        self._function, self._accelerator, self._outliner = function, accelerator, outliner
        self._weight_only = function.weight_only()
        self._taken: set[Node] = set()
        function.nodes = [part for node in function.nodes for part in self._judged(node)]
        self._users, self._returned = function.users(), function.returned()
        self._position = {node: position for position, node in enumerate(function.nodes)}

    def _judged(self, node: Node) -> list[Node]:
        """Offer a contraction to the accelerator, and return the operations that replace it.

        One that is declined gets a note of the reason. One that is taken is made to start from zero.
        """
        if not isinstance(node, Generic) or not (contraction := Contraction.of(Nest.of(node))):
            return [node]
        if node.results[0] in self._weight_only:
            return [node]
        if isinstance(reason := offer(contraction, self._accelerator), str):
            return [replace(node, location=with_note(node.location, reason))]
        if starts_from_zero(node):
            self._taken.add(node)
            return [node]
        sums = Tensor(contraction.type, node.shape)
        self._taken.add(product := replace(node, results=(sums,), init=(node.init[0].like(0),)))
        return [product, add_initial_value(node, View(sums, node.shape).at(poly.counters(node.parallel)))]

    def place(self) -> None:
        launched: dict[Node, list[Node]] = {}
        for node in self._function.nodes:
            if node in self._taken and isinstance(node, Generic):
                choice = max(self._choices(node), key=self._merit)
                copies, kernel, view = device_kernel(choice.contraction, choice.steps, choice.location)
                family = f"{self._accelerator.device}_contraction"
                launch = self._outliner.launch(kernel, list(kernel[-1].results), family)
                launched[choice.last] = [*copies, launch, replace(view, results=choice.last.results)]
        self._function.nodes = [part for node in self._function.nodes for part in launched.get(node, [node])]
        self._function.drop_dead_nodes()

    def _merit(self, choice: _Choice) -> tuple[int, int, bool]:
        """Rank a choice: convolutions first, and then the longest epilogue.

        Among equals, one with the weights on the right wins, since that spares the result a transposition.
        """
        form = choice.contraction
        return len(form.slides), self._position[choice.last], form.right.tensor in self._weight_only

    def _choices(self, node: Generic) -> Iterator[_Choice]:
        accelerator = self._accelerator
        for nest, last in [(Nest.of(node), node), *self._epilogues(node)]:
            contraction, (value,) = Contraction.of(nest), nest.values
            for form in (
                offer(arrangement, accelerator)
                for arrangement in ([contraction, contraction.swapped()] if contraction else [])
            ):
                if isinstance(form, str):
                    continue
                steps = steps_of(value, form.type, [poly.loop(number) for number in form.columns])
                if steps is None or not {step.type for step in steps} <= {form.type, value.type}:
                    continue
                if not steps or (value.type in accelerator.result_types and accelerator.finishes(steps)):
                    yield _Choice(form, steps, last, fused(*(source.location for source in nest.sources)))

    def _epilogues(self, root: Generic) -> Iterator[tuple[Nest, Generic]]:
        """Yield each elementwise operation that could end a contraction's kernel, with the nest of that kernel.

        Nothing outside the kernel may read the contraction, or any operation between the two.
        """
        # For each result: its operation with the earlier ones inlined, and all the operations that this stands for.
        merged: dict[Tensor, tuple[Generic, set[Node]]] = {}
        waiting = set(self._users[root.results[0]])
        while waiting and len(merged) < MOST_FOLLOWERS:
            waiting.remove(node := min(waiting, key=self._position.__getitem__))
            if not isinstance(node, Generic) or node.is_reduction or len(node.results) != 1:
                return
            whole: Generic | None = node
            covered: set[Node] = {root}
            for earlier, inlined in (merged[tensor] for tensor in node.inputs if tensor in merged):
                whole, covered = whole and inline(earlier, whole), covered | inlined
            if whole is None or not (nest := with_epilogue(root, whole)):
                return
            inner = [result for other in covered for result in other.results]
            covered.add(node)
            if all(tensor not in self._returned and covered.issuperset(self._users[tensor]) for tensor in inner):
                yield nest, node
            merged[node.results[0]] = whole, covered
            waiting.update(self._users[node.results[0]])
