"""`If`, `Loop`, `Scan` and sequences."""

import numpy as np
import pytest
from onnx_graph import Graph

import stepwell


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def branch(build):
    g = Graph()
    return g.body(build(g))


def loop_body(name, *state):
    g = Graph()
    return g, g.input(f"{name}_i", "int64"), g.input(f"{name}_on", "bool"), g.input(f"{name}_state", "float32", *state)


def test_branches():
    g = Graph()
    x, flag = g.input("x", "float32", "n", 3), g.input("flag", "bool")
    longer, negated = branch(lambda b: b.Concat(x, x, axis=0)), branch(lambda b: b.Neg(x))
    by_data = g.If(flag, then_branch=longer, else_branch=negated)
    by_size = g.If(g.Equal(g.Shape(x, end=1), 1), then_branch=branch(lambda b: b.Abs(x)), else_branch=negated)
    other_rank = branch(lambda b: b.Reshape(x, [-1]))
    fixed = g.If(g.Equal(g.Shape(x, start=1), 3), then_branch=other_rank, else_branch=negated)
    calls = [{"x": floats(n, 3), "flag": flag} for n in (1, 4) for flag in (False, True)]
    g.check([g.Relu(by_data), by_size, fixed], calls)


def test_loops():
    g = Graph()
    x, trips, flag = g.input("x", "float32", "n", 3), g.input("trips", "int64"), g.input("flag", "bool")
    start = g.Gather(x, 0)
    b, i, on, state = loop_body("counted", 3)
    row = b.Squeeze(b.Slice(x, b.Unsqueeze(i, [0]), b.Unsqueeze(b.Add(i, 1), [0])), [0])
    outputs = g.Loop(trips, flag, start, body=b.body(b.Identity(on), b.Add(state, row), b.Mul(state, row)), results=2)
    b, i, on, state = loop_body("until", 3)
    doubled = b.Add(state, state)
    small = b.Less(b.ReduceMax(b.Abs(doubled), keepdims=0), np.float32(99))
    body = b.body(small, doubled, b.Identity(i))
    outputs += [
        *g.Loop("", True, start, body=body, results=2),
        *g.Loop(g.Add(trips, 1), True, start, body=body, results=2),
    ]
    calls = [{"x": floats(n, 3), "trips": trips, "flag": True} for n, trips in ((1, 1), (12, 11), (5, 2))]
    program = g.check(outputs, calls)
    for trips, flag in ((0, True), (-1, True), (3, False)):
        state, rows, *_ = program(floats(4, 3), np.array(trips), np.array(flag))
        assert rows.shape == (0, 3) and (state == floats(4, 3)[0]).all()
    with pytest.raises(stepwell.InputError, match="slice that leaves its input"):
        program(floats(2, 3), np.array(3), np.array(True))


def test_a_branch_in_a_loop_writes_in_place():
    g = Graph()
    x = g.input("x", "float32", 1201)
    b, i, on, table = loop_body("filling", 1201)
    item = b.Gather(x, b.Unsqueeze(i, [0]))
    written = branch(lambda c: c.ScatterND(table, c.Reshape(i, [1, 1]), item))
    chosen = b.If(b.Greater(item, np.float32(0)), then_branch=written, else_branch=branch(lambda c: c.Identity(table)))
    program = g.check([g.Loop(1201, True, g.Neg(x), body=b.body(b.Identity(on), chosen))], [{"x": floats(1201)}])
    assert [launch.loops for launch in program._artifact.main.launches].count("1201") == 1
    assert program.memory(floats(1201)).arena < 1201


def test_a_value_grows_only_in_a_loop_that_can_be_unrolled():
    g = Graph()
    x, trips = g.input("x", "float32", "n"), g.input("trips", "int64")
    b, _, on, state = loop_body("growing", None)
    body = b.body(b.Identity(on), b.Concat(state, b.Neg(state), axis=0), b.ReduceMax(state))
    g.check(g.Loop(3, True, x, body=body, results=2), [{"x": floats(3), "trips": 0}], levels=[2])
    with pytest.raises(stepwell.UnsupportedError, match=r"Loop.*changes the shape"):
        g.compile(*g.Loop(trips, True, x, body=body, results=2))


def test_scan_along_other_axes_and_backward():
    g, b = Graph(), Graph()
    x, y, start = g.input("x", "float32", 2, "n", 3), g.input("y", "float32", "n", 3), g.input("start", "float32", 2, 3)
    state, p, q = b.input("state", "float32", 2, 3), b.input("p", "float32", 2, 3), b.input("q", "float32", 3)
    after = b.Tanh(b.Add(b.MatMul(state, floats(3, 3)), b.Mul(p, q)))
    outputs = g.Scan(
        *(start, x, y),
        body=b.body(after, b.Neg(after), b.Identity(q)),
        num_scan_inputs=2,
        scan_input_axes=[-2, 0],
        scan_input_directions=[0, 1],
        scan_output_axes=[-1, 0],
        scan_output_directions=[1, 0],
        results=3,
    )
    g.check(outputs, [{"x": floats(2, n, 3), "y": floats(n, 3), "start": floats(2, 3)} for n in (1, 6)])


def test_scan_of_a_batch_with_lengths():
    g, b = Graph(opset=8), Graph()
    inputs = g.input("lengths", "int64", 2), g.input("start", "float32", 2, 3), g.input("x", "float32", 2, 4, 3)
    after = b.Add(b.input("state", "float32", 3), b.input("row", "float32", 3))
    outputs = g.Scan(*inputs, body=b.body(after, b.Neg(after)), num_scan_inputs=1, results=2)
    g.check(outputs, [{"lengths": [4, 2], "start": floats(2, 3), "x": floats(2, 4, 3)}], levels=[2])


def test_sequences_between_nodes():
    g = Graph()
    x = g.input("x", "float32", "n", 5)
    columns, pairs = g.SplitToSequence(x, axis=1, keepdims=0), g.SplitToSequence(x, 2, axis=-1)
    changed = g.SequenceInsert(g.SequenceErase(columns, 1), g.Neg(g.SequenceAt(columns, -1)), 0)
    outputs = [g.ConcatFromSequence(changed, axis=-1, new_axis=1), g.SequenceAt(pairs, 2), g.SequenceLength(pairs)]
    g.check(outputs, [{"x": floats(3, 5)}], levels=[2])
    with pytest.raises(stepwell.UnsupportedError, match="SplitToSequence at node"):
        g.compile(columns)
