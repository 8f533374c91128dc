"""`topk`, `kthvalue` and the medians find their ranks without sorting, and settle ties as a stable sort does."""

import math

import jax
import numpy as np
import pytest
import torch
from helpers import assert_same, kernels
from jax_helpers import check
from onnx_graph import Graph

import stepwell


def lines(length, dtype):
    """Rows in orders and with ranges that take the selection through each of its paths."""
    noise, counting = torch.randn(length, dtype=torch.float64) * 100, torch.arange(length, dtype=torch.float64)
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        spread = torch.tensor([limits.min, limits.max, *(limits.max >> shift for shift in range(limits.bits))])
        rows = [noise, noise % 3, counting, -counting, counting * 0, spread[counting.long() * 7 % len(spread)]]
        return torch.stack([row.to(dtype) for row in rows])
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -math.nan], dtype=torch.float64)
    rows = [noise, noise.round() % 3, counting, -counting, counting * 0, 1 + 0.5 ** (counting % 60)]
    rows += [odd[torch.randint(7, (length,))], noise.where(noise > 0, math.nan), noise * math.nan]
    return torch.stack(rows).to(dtype)


def select(x):
    k, columns = x.shape[1] // 3 + 1, x.T.contiguous()
    return *x.topk(k), *columns.topk(1, 0, largest=False), *x.kthvalue(k), *columns.median(0), *x.nanmedian(1)


def by_sorting(x):
    k, (values, order), down = x.shape[1] // 3 + 1, x.sort(stable=True), x.sort(stable=True, descending=True)
    numbers = (x == x).sum(1, keepdim=True)
    middle = (numbers - 1).clamp(min=0) // 2
    ranks = middle * 0 + k - 1, middle.where(numbers == x.shape[1], numbers), middle
    singles = (part.gather(1, rank)[:, 0] for rank in ranks for part in (values, order))
    return down.values[:, :k], down.indices[:, :k], values[:, :1].T, order[:, :1].T, *singles


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_every_length_equals_a_stable_sort(dtype):
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    program = stepwell.compile(select, (lines(30, dtype),), dynamic_shapes=shapes)
    assert kernels(program).count("rank") == 5 and "sort" not in kernels(program)
    for length in [*range(3, 40), 257, 5000]:
        x = lines(length, dtype)
        for got, want in zip(program(x), by_sorting(x), strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_long_line_needs_scratch_for_its_positions_alone():
    def function(x):
        return x.topk(10).values, x.median(), x.nanmedian(), x.topk(0).values

    x = torch.randn(100_003)
    program = stepwell.compile(function, (x,), threads=1)
    assert_same(program(x), function(x))
    assert "sort" not in kernels(program) and program.memory(x).scratch < 9 * len(x)


def test_onnx_top_k_with_an_open_k():
    g = Graph()
    outputs = g.TopK(g.input("x", "float32", "n", 3), g.input("k", "int64", 1), axis=0, results=2)
    x = np.random.default_rng(0).integers(20, size=(101, 3)).astype(np.float32)
    program = g.check(outputs, [{"x": x[:n], "k": [k]} for n, k in ((101, 0), (101, 7), (101, 101), (1, 1))])
    assert "rank" in kernels(program) and "sort" not in kernels(program)


def test_jax_top_k():
    x = jax.device_put(np.round(np.random.default_rng(0).standard_normal((3, 101)), 1).astype(np.float32))
    program = check(lambda x: jax.lax.top_k(x, 7), x)
    assert "rank" in kernels(program) and "sort" not in kernels(program)
