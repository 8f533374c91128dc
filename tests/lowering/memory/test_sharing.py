"""Random host functions, run once on values and once in the memory that `Sharing` gives them."""

import random

import pytest

from stepwell.ir.loops.expr import Tensor
from stepwell.ir.loops.function import CHECK, IF, IN_PLACE, LAUNCH, UPDATES, WHILE, Function, Opaque, View
from stepwell.ir.mlir import build
from stepwell.ir.mlir.context import building
from stepwell.lowering.memory.sharing import Sharing


def views(tensors):
    return tuple(View(tensor, tensor.shape) for tensor in tensors)


def tensors(count):
    return tuple(Tensor("f32", (8,)) for _ in range(count))


def launch(*operands, in_place=False):
    return Opaque(LAUNCH, views(operands), tensors(1), attributes={IN_PLACE: True} if in_place else {})


def fill(choose, function, outside, depth):
    """Give a function operations and two outputs. Any write may be marked in place, whether or not that is safe."""
    known = [*outside, *function.inputs]
    for _ in range(choose.randint(0, 3)):
        kind, operands = choose.randrange(6 if depth else 4), choose.choices(known[-3:], k=2)
        if kind < 3:
            node = launch(*operands[: choose.randint(1, 2)], in_place=kind > 0)
        elif kind == 3:
            node = Opaque(CHECK, views(operands[:1]))
        elif kind == 4:
            branches = tuple(fill(choose, Function("region", is_branch=True), known, depth - 1) for _ in range(2))
            node = Opaque(IF, views(operands[:1]), tensors(2), regions=branches)
        else:
            test, body = (Function("region", inputs=[*tensors(2)], is_loop_body=is_body) for is_body in (False, True))
            test.nodes = [launch(choose.choice(known + test.inputs))]
            test.outputs = [*views(test.nodes[0].results)]
            node = Opaque(WHILE, views(operands), tensors(2), regions=(test, fill(choose, body, known, depth - 1)))
        function.nodes.append(node)
        known += node.results
    for number, tensor in enumerate(choose.choices(known[-3:], k=2)):
        is_kept = function.is_branch or (function.is_loop_body and tensor is function.inputs[number])
        if not is_kept and (tensor not in function.made() or tensor in function.returned()):
            function.nodes.append(launch(tensor))
            (tensor,) = function.nodes[-1].results
        function.outputs += views([tensor])
    return function


def run(function, memory, home, at_stop):
    """As `plan_memory` has it run. A kernel spoils its result before it reads, and a loop runs twice."""

    def copy(sources, targets):
        for view, target in zip(sources, targets):
            memory[home(target)] = memory[home(view.tensor)]

    for node in function.nodes:
        if node.name == CHECK:
            at_stop()
        elif node.name == IF:
            branch = node.regions[memory[home(node.operands[0].tensor)] % 2]
            run(branch, memory, home, at_stop)
            copy(branch.outputs, node.results)
        elif node.name == WHILE:
            copy(node.operands, node.results)
            for region in (*node.regions, *node.regions, node.regions[0]):
                copy(views(node.results), region.inputs)
                run(region, memory, home, at_stop)
                copy(region.outputs, node.results) if region.is_loop_body else at_stop()
        else:
            result, is_in_place = home(node.results[0]), IN_PLACE in node.attributes
            copy(node.operands[:is_in_place], node.results)
            old, memory[result] = memory[result] if is_in_place else 0, -1
            memory[result] = hash((old, *(memory[home(view.tensor)] for view in node.operands[is_in_place:]), id(node)))


def test_shared_memory_changes_no_value_and_no_input_before_a_stop():
    overwrites = 0
    for seed in range(2000):
        main = fill(random.Random(seed), Function("main", inputs=[*tensors(2)]), [], 2)
        with building():
            main.attributes[UPDATES] = build.attribute([[0, 0], [1, 1]])
            sharing = Sharing(main)
        given, places = dict(zip(main.inputs, (seed, seed // 2))), dict(sharing.overwrites)
        values, memory = dict(given), dict(given)

        def home(tensor):
            return places.get(sharing.home(tensor), sharing.home(tensor))

        def check_inputs():
            assert given.items() <= memory.items(), seed

        run(main, values, lambda tensor: tensor, lambda: None)
        run(main, memory, home, check_inputs)
        assert [memory[home(v.tensor)] for v in main.outputs] == [values[v.tensor] for v in main.outputs], seed
        overwrites += len(places)
    assert overwrites > 20


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_branch_takes_over_a_tensor_that_is_not_read_later(is_read_later):
    table = launch()
    write = launch(*table.results, in_place=True)
    branches = (
        Function("region", nodes=[write], outputs=[*views(write.results)]),
        Function("region", outputs=[*views(table.results)]),
    )
    branch = Opaque(IF, views(flag := tensors(1)), tensors(1), regions=branches)
    last = launch(*branch.results, *table.results * is_read_later)
    sharing = Sharing(Function("main", inputs=[*flag], nodes=[table, branch, last], outputs=[*views(last.results)]))
    assert sharing.home(*write.results) is sharing.home(*branch.results)
    assert (sharing.home(*table.results) is sharing.home(*branch.results)) != is_read_later
