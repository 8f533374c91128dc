"""Sizes that depend on data, inside branches and loops."""

import numpy as np
import pytest
import torch
from helpers import assert_same, strict
from onnx_graph import Graph
from torch._higher_order_ops import while_loop

import stepwell

# Each grows the arena, or shrinks what it holds.
VECTORS = [np.random.default_rng(size).standard_normal(size, np.float32) for size in (3, 5000, 0, 1, 70_000, 9)]


def above(graph, x, bound):
    return graph.Compress(x, graph.Greater(x, bound), axis=0)


def branch(write):
    graph = Graph()
    return graph.body(*write(graph))


def test_branches_give_sizes_of_their_own():
    graph = Graph()
    x, flag = graph.input("x", "float32", "n"), graph.input("flag", "bool")
    earlier = graph.Sin(x)
    chosen, total = graph.If(
        flag,
        then_branch=branch(
            lambda g: [kept := above(g, earlier, np.float32(0)), g.ReduceMax(g.Concat(kept, x, axis=0))]
        ),
        else_branch=branch(lambda g: [g.Concat(above(g, x, np.float32(1)), x, axis=0), g.ReduceMin(x)]),
        results=2,
    )
    outputs = [graph.Concat(earlier, graph.Abs(chosen), axis=0), chosen, total]
    graph.check(outputs, [{"x": x, "flag": flag} for x in VECTORS if len(x) for flag in (True, False)])


def test_a_branch_of_which_only_a_shape_is_used():
    graph = Graph()
    x, flag = graph.input("x", "float32", "n"), graph.input("flag", "bool")
    inner = branch(
        lambda g: [
            g.If(
                g.Not(flag),
                then_branch=branch(lambda h: [h.Neg(x)]),
                else_branch=branch(lambda h: [above(h, x, np.float32(0))]),
            )
        ]
    )
    chosen = graph.If(flag, then_branch=inner, else_branch=branch(lambda g: [g.Identity(x)]))
    graph.check([graph.Shape(chosen)], [{"x": x, "flag": flag} for x in VECTORS for flag in (True, False)])


def loop_over_bounds(graph, write_row):
    """In each iteration the bound falls, so more elements are above it."""
    x, body = graph.input("x", "float32", "n"), Graph()
    (
        body.input("i", "int64"),
        body.input("goes_on", "bool"),
        body.input("bound", "float32"),
        body.input("sums", "float32", "n"),
    )
    before = body.Cos("sums")
    kept = above(body, x, "bound")
    sums = body.Add(before, body.Cast(body.Size(above(body, body.Sin(kept), np.float32(0))), to=1))
    step = body.body(body.Identity("goes_on"), body.Sub("bound", np.float32(1)), sums, write_row(body, kept))
    return graph.Loop(graph.input("trips", "int64"), "", np.float32(2), x, body=step, results=3)


def test_a_loop_measures_in_every_iteration():
    graph = Graph()
    outputs = loop_over_bounds(graph, lambda body, kept: body.Size(kept))
    graph.check(outputs, [{"x": x, "trips": trips} for x in VECTORS for trips in (1, 4)])


@pytest.mark.vulkan
def test_a_loop_measures_on_a_gpu():
    graph = Graph()
    outputs = loop_over_bounds(graph, lambda body, kept: body.Size(kept))
    inputs = VECTORS[1], np.int64(3)
    for got, want in zip(graph.compile(*outputs, target="vulkan")(*inputs), graph.compile(*outputs)(*inputs)):
        np.testing.assert_allclose(got, want, rtol=1e-5)


def test_rows_of_differing_sizes_are_refused():
    graph = Graph()
    with pytest.raises(stepwell.UnsupportedError, match="depends on the data of an iteration"):
        graph.compile(*loop_over_bounds(graph, lambda body, kept: kept))


def test_cond():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x[x > 1].exp(), lambda x: x[x < 0] * x[x > 0].sum(), (x,)) + 1

    x = torch.randn(50) + 0.5
    for compiled in (stepwell.compile(function, (x,)), strict(function)):
        assert_same((compiled(x), compiled(-x)), (function(x), function(-x)))


def test_while_loop():
    def function(x):
        def step(count, x):
            return count + 1, x - x[x > x.mean()].mean() / 3

        return while_loop(lambda count, x: count < 4, step, (torch.tensor(0), x))[1]

    program = stepwell.compile(function, (x := torch.randn(50),))
    assert_same((program(x), program(x.exp())), (function(x), function(x.exp())))
