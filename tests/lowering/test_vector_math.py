import math

import pytest
import torch

import stepwell
from benchmarks.math_error import FUNCTIONS, greatest_error

BOUNDS = {"exp": 1.5, "log": 1.5, "tanh": 6, "erf": 6, "sin": 2, "cos": 2}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_in_ulp(name):
    assert greatest_error(lambda x: FUNCTIONS[name](x), step=1021) <= BOUNDS[name]


def test_special_values_are_exact():
    def function(x):
        """A wave has no limit, so for it a large finite value is not special."""
        return torch.cat([f(x[:5] if f in (torch.sin, torch.cos) else x) for f in FUNCTIONS.values()])

    x = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -1000.0, -3e38])
    actual, expected = stepwell.compile(function, (x,))(x), function(x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())
