"""Special functions and operators on representations, element by element over their whole range."""

import math

import pytest
import torch
from helpers import check

import stepwell

EDGES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 1e-30, -1e-30, 1e30]


def run(function, *inputs):
    return stepwell.compile(function, inputs)(*inputs)


def test_special_functions_reach_double_precision():
    def function(x, unit):
        bessel = [torch.special.i0e(x), torch.special.i1e(x), x.clamp(-600, 600).i0()]
        return [x.lgamma(), x.digamma(), *bessel, unit.erfinv()]

    x = torch.cat([torch.tensor(EDGES), torch.randn(200) * 15, torch.logspace(-8, 8, 50)]).double()
    small = torch.logspace(-15, 0, 60, dtype=torch.float64)
    unit = torch.cat([x[: len(EDGES)], small, small - 1])
    torch.testing.assert_close(run(function, x, unit), function(x, unit), rtol=1e-10, atol=1e-13, equal_nan=True)


def test_trigamma():
    """Against the zeta function, since eager's own series stops at nine digits."""
    x = torch.randn(99, dtype=torch.float64) * 9
    torch.testing.assert_close(run(lambda x: x.polygamma(1), x), torch.special.zeta(2, x), rtol=1e-12, atol=0)


def test_inverse_erf_in_float32():
    x = torch.tensor([1 - 2**-24, 0.999, 0.5, 1e-3, -1e-20])
    torch.testing.assert_close(run(lambda x: x.erfinv(), x), x.erfinv(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_representations_are_exact(dtype):
    def function(x, n):
        return torch.nextafter(x[:, None], x), *x.frexp(), torch.ldexp(x[:, None].expand(-1, len(n)), n)

    x, n = torch.tensor([*EDGES, 0.3, torch.finfo(dtype).max], dtype=dtype), torch.tensor([-20, 0, 3, 140, 1100])
    torch.testing.assert_close(run(function, x, n), function(x, n), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_common_divisors(dtype):
    slowest = [1, 2]  # neighbouring Fibonacci numbers take Euclid's algorithm the most steps
    while sum(slowest) <= torch.iinfo(dtype).max:
        slowest = [slowest[1], sum(slowest)]
    x = torch.tensor([0, 1, -12, 18, 200, *slowest]).to(dtype)
    check(lambda x: (torch.gcd(x[:, None], x), torch.lcm(x[:5, None], x[:5])), x)
