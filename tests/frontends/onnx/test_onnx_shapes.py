"""Reshapes, slices, pads and the operators that make tensors, with sizes from constants, open dimensions and inputs."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_graph import Graph, measured_sizes

import stepwell

END = 2**63 - 1


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def test_shape_arithmetic_leaves_no_launch():
    g = Graph()
    x = g.input("x", "float32", "b", "n", 6)
    shape = g.Shape(x)
    batch, length = (g.Unsqueeze(g.Gather(shape, dim), [0]) for dim in (0, -2))
    heads = g.Reshape(x, g.Concat(batch, length, g.Div(g.Slice(shape, [-1], [END]), 3), [-1], axis=0))
    wanted = g.Cast(g.Cast(g.Concat(batch, [-1, -1, -1], axis=0), to=6), to=7)
    ones = g.ConstantOfShape(g.Shape(wanted), value=numpy_helper.from_array(np.array([1])))
    spread = g.Expand(heads, g.Where(g.Equal(wanted, g.Mul(ones, -1)), ones, wanted))
    flat = g.Reshape(g.Slice(spread, [0], [END], [1]), g.Unsqueeze(g.ReduceProd(g.Shape(spread), keepdims=0), [0]))
    program = g.check([g.Neg(flat)], [{"x": floats(b, n, 6)} for b, n in ((1, 1), (3, 5))])
    assert measured_sizes(program, 2) == 0
    assert len(program._artifact.main.launches) - len(program._artifact.main.stops) == 1


def test_open_dimensions():
    g = Graph()
    x = g.input("x", "float32", "b", "n", 6)
    length = g.Shape(x, start=1, end=2)
    bounds = [(0, END, 1), (1, -1, 1), (-2, END, 1), (-1, -END, -1), (3, 0, -2), (-9, 4, 3), (2, 1, 1), (-9, -END, -1)]
    outputs = [g.Slice(x, [start], [end], [1], [step]) for start, end, step in bounds]
    outputs += [g.Pad(x, [0, 2, 3, 0, 1, -1], mode=mode) for mode in ("constant", "edge")]
    outputs += [g.Pad(x, [7, 2, 1, 9], "", [1, -1], mode="wrap"), g.Pad(x, [2, 5], "", [2], mode="reflect")]
    outputs += [
        g.Slice(x, g.Sub(length, 1), length, [-2]),
        g.Pad(x, g.Concat(length, [0], axis=0), g.ReduceMax(x, keepdims=0), [1]),
        g.Concat(x, g.Neg(x), g.Slice(x, [1], [3], [1]), axis=1),
        g.Tile(x, g.Concat(length, [2, 1], axis=0)),
        g.Reshape(x, [0, -1, 3]),
        g.Reshape(x, [2, -1]),
        g.Flatten(g.Transpose(x), axis=-1),
        g.Gather(x, -1, axis=1),
        g.Squeeze(g.Slice(x, [-1], [END], [1]), [1]),
        g.Range(g.Squeeze(length), -2, -3),
        g.Range(np.float32(0.5), g.Cast(g.Size(x), to=1), np.float32(2.5)),
        g.Trilu(x, -1),
        g.Trilu(x, g.Squeeze(g.Neg(length)), upper=0),
        g.EyeLike(g.Flatten(x), k=1, dtype=7),
        *g.Split(x, axis=2, num_outputs=2, results=2),
        *g.Split(x, g.Concat([1], g.Sub(length, 1), axis=0), axis=1, results=2),
    ]
    g.check(outputs, [{"x": floats(b, n, 6)} for b, n in ((1, 1), (2, 2), (3, 7))])


def test_empty_dimensions():
    g = Graph()
    x = g.input("x", "float32", "n", "m")
    outputs = [
        g.Slice(x, [start], [end], [0], [step]) for start, end, step in ((-1, -END, -1), (1, END, 2), (-1, 5, 1))
    ]
    outputs += [g.Pad(x, [1, 0, 2, 1]), g.Concat(x, x, axis=0), g.Tile(x, [2, 0]), g.NonZero(x), g.CumSum(x, 0)]
    outputs += [g.Expand(x, [2, 1, 1]), g.Reshape(x, g.Shape(g.Transpose(x)), allowzero=1), g.Unsqueeze(x, [1])]
    g.check(outputs, [{"x": floats(*shape)} for shape in ((0, 3), (2, 0), (0, 0), (3, 2))], levels=[2])


def test_a_bound_that_could_be_negative_keeps_sizes_simple():
    g = Graph()
    x = g.input("x", "float32", "n", 3)
    length = g.Shape(x, end=1)
    last = g.Slice(x, g.Sub(length, 1), length)
    # Only a size that is known to be 1 can be squeezed without naming its axis.
    g.check([g.Squeeze(last)], [{"x": floats(n, 3)} for n in (1, 4)], levels=[2])


def test_a_capped_size_broadcasts_as_the_size_itself():
    g = Graph()
    x = g.input("x", "float32", "n", 3)
    total = g.Add(x, g.Slice(floats(5, 3), [0], g.Shape(x, end=1)))
    program = g.check([g.MatMul(g.Transpose(total), x), total], [{"x": floats(n, 3)} for n in (1, 5)], levels=[2])
    with pytest.raises(stepwell.InputError, match="Add"):
        program(floats(6, 3))


def test_axes_and_bounds_from_inputs():
    g = Graph()
    x = g.input("x", "float32", "a", "b", 4)
    axis, start, end, step = (g.input(name, "int64", 1) for name in ("axis", "start", "end", "step"))
    shape, pads = g.input("shape", "int64", 2), g.input("pads", "int64", 2)
    wider = g.Unsqueeze(x, axis)
    outputs = [wider, g.Squeeze(wider, axis), g.Slice(x, start, end, axis, step), g.Reshape(x, shape)]
    outputs += [g.Pad(x, pads, "", axis, mode=mode) for mode in ("constant", "edge", "reflect")]
    outputs += [g.CumSum(x, g.Squeeze(axis), exclusive=1, reverse=1), g.Trilu(x, g.Squeeze(start))]
    outputs += [g.Expand(g.Unsqueeze(step, [0]), g.Abs(pads)), g.Range(*map(g.Squeeze, (step, g.Mul(step, 4), step)))]
    names = "axis", "start", "end", "step", "shape", "pads"
    cases = [([0], [1], [END], [1], [0, -1], [1, 2]), ([-1], [END], [-END - 1], [-2], [-1, 2], [2, -1])]
    cases += [([1], [-2], [-2], [5], [4, 15], [0, 0]), ([-2], [-99], [99], [2], [-1, 0], [-1, 1])]
    calls = [{"x": floats(3, 5, 4), **dict(zip(names, map(np.array, case)))} for case in cases]
    program = g.check(outputs, calls)
    for name, value, message in [
        ("axis", [4], "axis that is out of range"),
        ("step", [0], "step of 0"),
        ("shape", [7, -1], "does not hold the elements"),
        ("shape", [-1, -1], "does not hold the elements"),
        ("shape", [2**62 + 15, 4], "does not hold the elements"),
        ("pads", [-2, -2], "negative size"),
        ("pads", [END, END], "pads by too much"),
    ]:
        with pytest.raises(stepwell.InputError, match=message):
            program(**calls[0] | {name: np.array(value)})


def test_repeated_nodes_share_their_measured_sizes():
    g = Graph()
    x = g.input("x", "float32", 5)
    total = g.Add(*(g.NonZero(g.Greater(x, np.float32(0))) for _ in range(2)))
    assert measured_sizes(g.check([total], [{"x": floats(5)}], levels=[2]), 0) == 1


def test_only_the_sizes_that_depend_on_data_are_measured():
    g = Graph()
    x, count = g.input("x", "float32", "n", 3), g.input("count", "int64", 1)
    zeros = g.ConstantOfShape(g.Concat(g.Shape(x), count, axis=0))
    assert measured_sizes(g.check([zeros], [{"x": floats(2, 3), "count": [n]} for n in (0, 4)], levels=[2]), 1) == 1


def test_attributes_of_old_opsets():
    g = Graph(opset=9)
    x = g.input("x", "float32", "n", 4, 1, 6)
    outputs = [
        g.Squeeze(x, axes=[2]),
        g.Unsqueeze(x, axes=[4, 0]),
        g.Slice(x, starts=[1, -4], ends=[99, -1], axes=[0, 3]),
    ]
    outputs += [g.Pad(x, pads=[0, 1, 0, 2, 0, 0, 3, 1], value=1.5), *g.Split(x, axis=3, split=[1, 5], results=2)]
    outputs += [*g.TopK(x, k=2, results=2), g.SpaceToDepth(g.DepthToSpace(x, blocksize=2), blocksize=2)]
    g.check(outputs, [{"x": floats(n, 4, 1, 6)} for n in (1, 3)], levels=[2])


def test_reflection_that_is_longer_than_its_input():
    g = Graph()
    program = g.compile(g.Pad(g.input("x", "float32", "n"), [7, 9], mode="reflect"))
    for x in (floats(1), floats(3), floats(11)):
        np.testing.assert_array_equal(program(x), np.pad(x, (7, 9), "reflect"))
    with pytest.raises(stepwell.InputError, match=r"has shape \(0,\).*Pad at node"):
        program(floats(0))


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Reshape(x, [4, -1]),
        lambda g, x: g.Reshape(x, [2, 3, 0]),
        lambda g, x: g.Squeeze(x, [0]),
        lambda g, x: g.Unsqueeze(x, [1, -3]),
        lambda g, x: g.Slice(x, [0], [1], [2]),
        lambda g, x: g.Expand(x, [4, 3]),
        lambda g, x: g.Concat(x, g.Transpose(x), axis=0),
    ],
)
def test_invalid_constants_are_refused(build):
    g = Graph()
    with pytest.raises(stepwell.CompileError, match="not valid"):
        g.compile(build(g, g.input("x", "float32", 2, 3)))
