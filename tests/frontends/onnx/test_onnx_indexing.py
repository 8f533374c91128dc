"""Gathers, scatters, sorting and selection."""

import numpy as np
import pytest
from onnx_graph import Graph

import stepwell


def test_gathers_and_scatters():
    g, random = Graph(), np.random.default_rng(0)
    x, updates = g.input("x", "float32", "n", 5, 3), g.input("updates", "float32", "n", "k", 3)
    each, pairs = g.input("each", "int64", "n", "k", 3), g.input("pairs", "int64", "n", "k", 2)
    column, rows = g.Slice(pairs, [1], [2], [2]), g.Cast(g.Gather(each, 0, axis=2), to=6)
    outputs = [g.Gather(x, rows, axis=1), g.GatherElements(x, each, axis=-2), g.GatherND(x, pairs)]
    outputs += [g.GatherND(x, column, batch_dims=1), g.OneHot(each, 4, np.float32([-1, 2]), axis=1)]
    for reduction in ("none", "add", "mul", "max"):
        outputs += [g.ScatterElements(x, each, updates, axis=1, reduction=reduction)]
        outputs += [g.ScatterND(x, pairs, updates, reduction=reduction)]
    outputs += [g.ReverseSequence(x, g.input("lengths", "int64", "n"), batch_axis=0, time_axis=1)]

    def call(n, k):
        return {
            "x": random.standard_normal((n, 5, 3), np.float32),
            "updates": random.standard_normal((n, k, 3), np.float32),
            "each": random.integers(-5, 5, (n, k, 3)),
            "pairs": random.integers([-n, -5], [n, 5], (n, k, 2)),
            "lengths": random.integers(1, 6, n),
        }

    program = g.check(outputs, [call(1, 1), call(3, 7)])
    for name, value, error in (("each", 5, IndexError), ("pairs", -6, IndexError), ("lengths", 6, stepwell.InputError)):
        inputs = call(2, 3)
        inputs[name].flat[-1] = value
        with pytest.raises(error, match="out of range"):
            program(**inputs)


def test_sorting_and_selection():
    g, random = Graph(), np.random.default_rng(0)
    x, k = g.input("x", "float32", 2, "n", "m"), g.input("k", "int64", 1)
    outputs = [*g.TopK(x, k, axis=1, results=2), *g.TopK(x, [1], largest=0, results=2), g.NonZero(x)]
    outputs += [*g.Unique(x, results=4), *g.Unique(x, axis=1, sorted=0, results=4), g.CumSum(x, 1)]
    mask = g.Cast(g.Gather(g.Gather(x, 0), 0, axis=1), to=9)
    outputs += [g.Compress(x, mask, axis=1), g.Compress(x, mask)]
    calls = [
        {"x": random.integers(0, top, (2, n, m)).astype(np.float32), "k": [k]}
        for n, m, k, top in ((1, 1, 1, 1), (23, 2, 5, 2), (7, 3, 7, 9))
    ]
    program = g.check(outputs, calls)
    with pytest.raises(stepwell.InputError, match="k that is larger"):
        program(calls[0]["x"], np.array([2]))


def test_the_widest_integers():
    g = Graph(opset=28)
    x = g.input("x", "uint64", 3)
    mean = g.ScatterElements(x, [0, 0, -1], x, reduction="mean")
    top, means = g.compile(g.TopK(x, [3], results=2)[0], mean)(np.uint64([2**64 - 1, 2**63 + 1, 5]))
    assert top.tolist() == [2**64 - 1, 2**63 + 1, 5]
    assert means.tolist() == [(2 * (2**64 - 1) + 2**63 + 1) // 3, 2**63 + 1, 5]


def test_a_cache_is_updated_within_its_bounds():
    def compiled(mode):
        g = Graph(opset=24)
        cache, new = g.input("cache", "float32", 2, 1, "n", 1), g.input("new", "float32", 2, 1, 2, 1)
        return g.compile(g.TensorScatter(cache, new, g.input("at", "int64", 2), mode=mode))

    linear, circular = compiled("linear"), compiled("circular")
    cache, new = np.zeros((2, 1, 3, 1), np.float32), np.float32([1, 2, 3, 4]).reshape(2, 1, 2, 1)
    assert linear(cache, new, np.array([0, 1])).ravel().tolist() == [1, 2, 0, 0, 3, 4]
    assert circular(cache, new, np.array([2, 7])).ravel().tolist() == [2, 0, 1, 0, 3, 4]
    with pytest.raises(IndexError, match="do not fit"):
        linear(cache, new, np.array([0, 2]))
