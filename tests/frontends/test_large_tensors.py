"""Long sums stay accurate, and offsets do not wrap at 32 bits."""

import pytest
import torch
from helpers import assert_same, strict

import stepwell


@pytest.mark.parametrize("level", [0, 2])
def test_mean_of_a_hundred_million_values(level):
    """A running total in f32 stops growing at about 2**24 terms."""
    x = torch.rand(10**4) + 1

    def function(x):
        many = x.expand(10**4, -1)
        return many.mean(), many.reshape(-1, 2).mean(0)

    expected = x.double().mean().float(), x.double().view(-1, 2).mean(0).float()
    assert_same(stepwell.compile(function, (x,), opt_level=level)(x), expected)


@pytest.mark.parametrize("level", [0, 2])
def test_offsets_past_32_bits(level):
    """Only the pages that are touched take memory."""
    x, rows = torch.empty(2**16 + 3, 2**16, dtype=torch.uint8), torch.tensor([2**15 + 1, 1, -1])
    for row in (1, 2, 2**15 + 1, 2**15 + 2, -2, -1):
        x[row] = torch.randint(256, (2**16,))

    def function(x, rows):
        flat = x.flatten()
        return x[-1, -9:] + 1, x[rows, 5:40], x[2 :: 2**15].sum(1), flat[rows[:2] * 2**16 + 7], flat[-50:].flip(0)

    assert_same(strict(function, opt_level=level)(x, rows), function(x, rows))


def test_loop_of_more_than_32_bits():
    def function(step):
        return (torch.arange(2**31 + 9) * step).max()

    assert stepwell.compile(function, (torch.tensor(3),))(torch.tensor(3)) == (2**31 + 8) * 3
