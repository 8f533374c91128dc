import pytest
import torch
from helpers import Function, assert_same, check, file_check, kernels, strict
from torch._higher_order_ops import while_loop

import stepwell


def both_ways(function, *cases, **options):
    """One compilation by each way in, for several inputs."""
    plain, tuned = (stepwell.compile(function, cases[0], opt_level=level, **options) for level in (0, 2))
    backend = strict(function)
    with torch.no_grad():
        for case in cases:
            for compiled in (plain, tuned, backend):
                assert_same(compiled(*case), function(*case))
    return tuned


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(7, 33), torch.nn.Linear(7, 33)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.first(x).relu(), lambda x: self.second(x * 2), (x,)) + 1


def test_branch_is_in_the_one_call_with_its_weights_packed_once():
    model, x = Gated(), torch.rand(5, 7)
    rows = {"dynamic_shapes": ({0: torch.export.Dim("rows")},)}
    program = both_ways(model, (x,), (-x,), (x[:1],), **rows)
    assert kernels(program).count("contraction") == 2
    assert program.memory(x).weights < 1.5 * sum(weight.nbytes for weight in model.parameters())
    file_check(
        stepwell.lower(model, (x,), to="kernels"),
        "CHECK: func.func @main\nCHECK: scf.if\nCHECK-NEXT: tensor.empty\nCHECK-NEXT: kernel = @contraction",
    )


def test_branches_of_different_sizes_and_on_a_size():
    def function(x):
        y = torch.cond(x[0, 0] > 0, lambda x: x[:2] + 1, lambda x: x * 2, (x,))
        return y.sum(0), y, torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,))

    x = torch.rand(5, 3)
    both_ways(function, (x,), (-x,), (-x[:3],), dynamic_shapes=({0: torch.export.Dim("rows", min=3)},))


def test_only_the_branch_taken_is_checked():
    def function(x, i):
        return torch.cond(i.max() < 3, lambda: x[i], lambda: i * 1.0)

    both_ways(function, (torch.randn(3), torch.tensor([0, 2])), (torch.randn(3), torch.tensor([0, 9])))


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_loop_that_swaps_and_nests(steps):
    def function(a, b, limit):
        def step(i, a, b):
            return i + 1, b.clone(), torch.cond(i % 2 == 0, lambda: a + b, lambda: (a @ b.T @ b).tanh())

        return while_loop(lambda i, a, b: i < limit, step, (torch.tensor(0), a, b))

    both_ways(function, (torch.randn(9, 5), torch.randn(9, 5), torch.tensor(steps)))


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(5, 5)

    def forward(self, x):
        def step(i, state, outputs):
            torch._check(i >= 0)
            torch._check(i < x.shape[0])
            state = self.cell(state + x[i] * (i % 3) + x.narrow(0, i, 1)[0]).tanh()
            return i + 1, state, outputs.select_scatter(state, 0, i)

        return while_loop(lambda i, *_: i < x.shape[0], step, (0, torch.zeros_like(x[0]), torch.zeros_like(x)))


def test_loop_with_a_counter_fills_a_table_in_place():
    model, x = Recurrent(), torch.randn(7, 2, 5)
    both_ways(model, (x,))
    file_check(stepwell.lower(model, (x,), to="kernels"), "CHECK: scf.while\nCHECK: in_place")


def test_failed_check_ends_a_loop():
    def function(x, i):
        return while_loop(lambda i, total: total < 1e9, lambda i, total: (i + 1, total + x[i][0]), (i, x.sum()))

    x = torch.ones(4)
    program = stepwell.compile(function, (x, torch.tensor([0])))
    with pytest.raises(IndexError, match="out of range"):
        program(x, torch.tensor([0]))


def test_gradient_of_a_branch():
    model, x = Gated(), torch.rand(5, 7, requires_grad=True)
    gradients = [
        torch.autograd.grad(call(x).square().sum(), [x, model.first.weight]) for call in (strict(model), model)
    ]
    assert_same(*gradients)


def test_obstacle_in_a_branch_is_named():
    def function(x):
        return torch.cond(x.sum() > 0, lambda: torch.special.airy_ai(x).sum(), lambda: x.sum())

    with pytest.raises(stepwell.UnsupportedError, match="special_airy_ai"):
        stepwell.compile(function, (torch.randn(3),))
    with pytest.warns(UserWarning, match="special_airy_ai"), torch.no_grad():
        x = torch.tensor([3.0, -1])
        assert torch.compile(function, backend="stepwell", fullgraph=True)(x) == function(x)


def test_empty_result_in_another_shape():
    check(Function(lambda x: x.relu().view(0, 5)), torch.empty(0, 3))


def test_a_check_of_a_tensor():
    def function(x):
        torch._check_tensor_all(x > 0)
        return x.log()

    program = stepwell.compile(function, (x := torch.rand(5) + 1,))
    assert_same(program(x), x.log())
    with pytest.raises(RuntimeError):
        program(-x)
