"""Attention for a step of decoding, and the versions of kernels for one row."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_same, check, file_check, kernels
from onnx_graph import Graph
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import stepwell


def operands(queries, keys, heads=(6, 2), features=(24, 24)):
    shapes = (heads[0], queries, features[0]), (heads[1], keys, features[0]), (heads[1], keys, features[1])
    return [torch.randn(1, *shape) for shape in shapes]


def families(program):
    return [fields["family"] for fields in program.schedules.values()]


@pytest.mark.parametrize(("queries", "heads"), [(1, (1, 1)), (1, (6, 2)), (5, (6, 2))])
def test_a_short_cache_takes_one_kernel(queries, heads):
    program = check(lambda *x: sdpa(*x, enable_gqa=True), *operands(queries, 37, heads), levels=[2])
    assert families(program) == ["few-queries"]


def test_queries_and_keys_that_are_scaled_apart():
    """PyTorch spells it so for values of another size than the keys, and so does its exporter for ONNX."""
    assert families(check(sdpa, *operands(1, 37, (3, 3), (24, 19)), levels=[2])) == ["few-queries"]


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo().min])
def test_only_the_visible_part_of_a_long_cache_is_read(hidden):
    def step(q, k, v, first, last):
        at = torch.arange(k.shape[2])
        return sdpa(
            q, k.float(), v.float(), torch.where((at >= first) & (at <= last), 0, hidden)[None], enable_gqa=True
        )

    q, k, v = operands(1, 700)
    given = q, k.half(), v.half()
    program = check(step, *given, torch.tensor(0), torch.tensor(699), levels=[2])
    assert "few-queries" in families(program) and program.memory(*given, 0, 0).arena < 700 * 24
    for first, last in ((0, 0), (3, 127), (128, 129), (250, 698), (699, 699), (5, 4)):
        expected, spoilt = step(*given, first, last), [tensor.clone() for tensor in given[1:]]
        for tensor in spoilt if first <= last else ():
            tensor[:, :, :first], tensor[:, :, last + 1 :] = math.nan, math.nan
        assert_same(program(q, *spoilt, first, last), expected)


def test_a_visible_nan_shows_and_no_keys_give_zeros():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    keys = {2: Dim("keys")}
    program = check(attend, *operands(2, 9, (3, 3)), levels=[2], dynamic_shapes=(None, keys, keys))
    for count in (0, 1, 127, 128, 129, 400):
        q, k, v = operands(2, count, (3, 3))
        k[0, 0, -1:, 3], v[0, 1, :1, 5] = math.nan, math.inf
        assert_same(program(q, k, v), attend(q, k, v))


def test_from_onnx_and_jax():
    import jax

    graph, shapes = Graph(), {"q": (3, 1, 16), "k": (3, 300, 16), "v": (3, 300, 16), "mask": (1, 300)}
    q, k, v, mask = (graph.input(name, np.float32, *shape) for name, shape in shapes.items())
    weights = graph.Softmax(graph.Add(graph.MatMul(q, graph.Transpose(k, perm=[0, 2, 1])), mask), axis=-1)
    call = {name: torch.randn(shape).numpy() for name, shape in shapes.items()}
    call["mask"][:, 140:] = np.finfo(np.float32).min
    assert "few-queries" in families(graph.check([graph.MatMul(weights, v)], [call], levels=[2]))

    def attend(q, k, v, length):
        return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=length)

    given = (*(x.transpose(1, 2).numpy() for x in operands(1, 300, features=(16, 16))), np.array([77], np.int32))
    program = stepwell.compile(attend, tuple(map(jax.numpy.asarray, given)))
    assert "few-queries" in families(program)
    np.testing.assert_allclose(program(*given), attend(*given), atol=1e-5)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.other = (torch.nn.Linear(70, columns) for columns in (192, 192, 64))

    def forward(self, x):
        return torch.nn.functional.silu(self.gate(x)) * self.up(x), self.other(x)


def test_products_of_one_row_that_share_it_are_one_kernel():
    assert kernels(check(Gated(), torch.randn(1, 70), levels=[2])) == ["contraction"]
    assert kernels(check(Gated(), torch.randn(9, 70), levels=[2])) == ["contraction"] * 3


def test_open_rows_have_a_version_for_one_on_the_same_weights():
    model, shapes = Gated().requires_grad_(False), ({0: Dim("rows")},)
    program = check(model, torch.randn(9, 70), levels=[2], dynamic_shapes=shapes)
    for rows in (0, 1, 2, 50):
        assert_same(program(x := torch.randn(rows, 70)), model(x))
    assert program.memory(x).weights < 1.5 * 4 * sum(weight.numel() for weight in model.parameters())
    ran = [{kernel.launch.kernel for kernel in program.profile(x[:rows]).kernels} for rows in (1, 2)]
    assert [program.schedules[name]["rows"] for name in ran[0] - ran[1]] == [1]
    file_check(
        stepwell.lower(model, (x,), to="kernels", dynamic_shapes=shapes),
        "CHECK: scf.if\nCHECK: kernel = @\nCHECK-NOT: kernel = @\nCHECK: else\nCHECK-COUNT-3: kernel = @",
    )


def test_versions_take_no_more_memory():
    model, x = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))), torch.randn(999, 64)
    program = check(model, x, levels=[2], dynamic_shapes=({0: Dim("rows")},))
    assert program.memory(x).arena == 2 * x.nbytes


def test_the_length_of_a_signal_gets_no_version_for_one_row():
    pointwise, shapes = torch.nn.Conv1d(80, 80, 1), ({2: Dim("length")},)
    for groups, versions in ((1, 0), (80, 1)):
        model = torch.nn.Sequential(torch.nn.Conv1d(80, 80, 3, padding=1, groups=groups), pointwise)
        text = str(stepwell.lower(model, (torch.randn(1, 80, 9),), to="kernels", dynamic_shapes=shapes))
        assert text.count("scf.if") == versions
