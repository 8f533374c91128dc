"""`associative_scan` under `torch.compile`, against a loop over the elements."""

import pytest
import torch
from helpers import assert_same, strict
from torch._higher_order_ops.associative_scan import associative_scan

import stepwell


def follow(earlier, later):
    """Compose two steps of `state = decay * state + drive`, whose order matters."""
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def recurrence(decay, drive, reverse=False):
    return associative_scan(follow, (decay, drive), dim=1, reverse=reverse)[1]


def looped(decay, drive):
    states = [drive[:, 0]]
    for step in range(1, drive.shape[1]):
        states.append(decay[:, step] * states[-1] + drive[:, step])
    return torch.stack(states, dim=1)


def with_gradients(function, inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), inputs, materialize_grads=True)


def operands(length):
    return torch.rand(3, length, 5, requires_grad=True), torch.randn(3, length, 5, requires_grad=True)


@pytest.mark.parametrize("length", [1, 2, 11])
def test_a_recurrence_and_its_gradients(length):
    inputs = operands(length)
    assert_same(with_gradients(strict(recurrence, dynamic=False), inputs), with_gradients(looped, inputs))


@torch.no_grad()
def test_in_reverse():
    decay, drive = operands(6)
    assert_same(strict(recurrence)(decay, drive, True), looped(decay.flip(1), drive.flip(1)).flip(1))


def test_one_graph_serves_open_lengths_up_to_a_power_of_four():
    compiled = strict(recurrence)
    for length, stance in ((5, "default"), (2, "fail_on_recompile"), (16, "fail_on_recompile"), (17, "default")):
        inputs = operands(length)
        for x in inputs:  # with gradients, PyTorch traces no scan whose other sizes are open
            torch._dynamo.mark_dynamic(x, 1)
        with torch.compiler.set_stance(stance):
            assert_same(with_gradients(compiled, inputs), with_gradients(looped, inputs))


@torch.no_grad()
def test_a_captured_tensor_and_sequences_of_different_ranks():
    def run(x, gains, floor):
        def combine(earlier, later):
            return earlier[0] * later[0], torch.maximum(torch.maximum(earlier[1], later[1]), floor)

        return associative_scan(combine, (gains, x), dim=0)

    x, gains, floor = torch.randn(5, 5), torch.rand(5), torch.randn(5)
    largest = torch.cat([x[:1], torch.maximum(x.cummax(0).values[1:], floor)])
    assert_same(strict(run)(x, gains, floor), (gains.cumprod(0), largest))


@torch.no_grad()
def test_inside_a_branch():
    def run(choice, decay, drive):
        return torch.cond(choice, lambda a, b: recurrence(a, b), lambda a, b: a + b, (decay, drive))

    inputs = [x.detach() for x in operands(4)]
    assert_same(strict(run)(torch.tensor(True), *inputs), looped(*inputs))


@torch.no_grad()
def test_a_bound_on_the_length_gives_one_graph():
    compiled = strict(recurrence)
    for length, stance in ((3, "default"), (40, "fail_on_recompile")):
        inputs = operands(length)
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 1, min=2, max=40)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*inputs), looped(*inputs))


@torch.no_grad()
@pytest.mark.parametrize("length", [3, 4])
def test_elements_that_are_scalars(length):
    def run(x, decay, drive):
        return associative_scan(lambda a, b: a + b + 1, x, 0), associative_scan(follow, (decay, drive), 0)[1]

    x, decay, drive = torch.randn(length), torch.rand(length), torch.randn(length, 3)
    expected = x.cumsum(0) + torch.arange(length), looped(decay[None, :, None], drive[None])[0]
    assert_same(strict(run, dynamic=False)(x, decay, drive), expected)


@torch.no_grad()
def test_a_length_from_data_is_left_to_pytorch():
    def run(x):
        kept = x[x > 0]
        torch._check(kept.shape[0] > 1)
        return associative_scan(lambda a, b: a + b, kept, 0)

    with pytest.raises(stepwell.UnsupportedError, match="associative_scan"):
        strict(run)(torch.rand(9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.complex64])
def test_a_number_that_vmap_converts(dtype):
    run, x = torch.vmap(lambda a: a * 0.5 + a * 3), torch.arange(5).to(dtype)
    assert_same(strict(run)(x), run(x))
