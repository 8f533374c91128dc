import math

import numpy as np
import pytest
import torch
from helpers import assert_same, check, kernels
from onnx_graph import Graph
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import stepwell
from fuzz.variants import compiling_as


def fused(function, *inputs, **options):
    program = check(function, *inputs, levels=[2], **options)
    assert kernels(program).count("attention") == 1 and "contraction" not in kernels(program)
    return program


def operands(queries, keys, heads=(2, 2), features=(13, 13), dtype=torch.float32):
    shapes = (heads[0], queries, features[0]), (heads[1], keys, features[0]), (heads[1], keys, features[1])
    return [torch.randn(1, *shape).to(dtype) for shape in shapes]


def spelled_out(q, k, v, bias):
    scores = (q @ k.transpose(-1, -2) * 0.3).tanh() * 5 + bias
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (powers / powers.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2) + 1


def test_any_spelling_with_remainders_in_every_loop():
    fused(spelled_out, *operands(71, 263, features=(5, 19)), torch.randn(2, 71, 263))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_causal_with_shared_keys(dtype):
    fused(lambda *x: sdpa(*x, is_causal=True, enable_gqa=True), *operands(300, 300, (4, 2), dtype=dtype))


@pytest.mark.parametrize("variant", ["x86-64-v3", "x86-64-v4"])
def test_heads_narrower_than_half_a_vector(variant):
    """Their results are stored with the queries innermost, or the heads that share their keys."""
    with compiling_as(variant):
        fused(sdpa, *operands(37, 21, features=(3, 3)))
        fused(lambda *x: sdpa(*x, enable_gqa=True), *operands(13, 5, (16, 1), features=(2, 2)))
        check(torch.nn.TransformerEncoderLayer(32, 8, 16).eval(), torch.randn(40, 2, 32), levels=[2])


def test_rows_that_are_all_masked_are_what_each_spelling_makes_them():
    mask = torch.rand(17, 140) > 0.5
    mask[3], mask[5, :130] = False, False
    fused(lambda q, k, v, mask: sdpa(q, k, v, mask), *operands(17, 140), mask)
    fused(lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ v, *operands(17, 140), mask)


def test_what_a_mask_reads_for_each_query_alone_takes_one_row_of_scratch():
    def from_positions(q, k, v, of_queries, of_keys):
        return sdpa(q, k, v, of_keys <= of_queries[:, None])

    inputs = [*operands(128, 128), torch.arange(128), torch.arange(128)]
    masked, plain = fused(from_positions, *inputs, threads=1), fused(sdpa, *inputs[:3], threads=1)
    assert masked.memory(*inputs).scratch <= plain.memory(*inputs[:3]).scratch + 4096


def test_a_skipped_block_hides_no_nan():
    def windowed(q, k, v):
        i, j = torch.arange(280)[:, None], torch.arange(280)
        return (q @ k.mT + torch.where((j <= i) & (j > i - 40), 0, -math.inf)).softmax(-1) @ v

    q, k, v = operands(280, 280)
    program = fused(windowed, q, k, v)
    assert program.memory(q, k, v).arena < 280 * 280
    v[0, 0, 279, 2], k[0, 1, 0, 0] = math.inf, math.nan
    assert_same(program(q, k, v), windowed(q, k, v))


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo().min])
def test_a_mask_from_data_hides_whole_blocks(masked):
    mask = torch.full((70, 400), masked).triu(200)
    mask[7], mask[40, :300], mask[40, 300:] = masked, masked, 0
    fused(lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v, *operands(70, 400), mask)


def test_a_finite_mask_does_not_hide_a_score_that_outweighs_it():
    mask = torch.zeros(20, 300)
    mask[:, 100:] = -1e30
    q, k, v = operands(20, 300)
    q[..., 0], k[..., 0] = 1e31, 0
    k[:, :, 290, 0] = 1
    fused(lambda q, k, v, mask: (q @ k.mT + mask).softmax(-1) @ v, q, k, v, mask)


def test_a_mask_from_positions_and_documents():
    def packed(q, k, v, at, document):
        mask = (at[:, None] >= at) & (document[:, None] == document)
        return sdpa(q, k, v, mask, enable_gqa=True)

    fused(packed, *operands(300, 300, (4, 2)), torch.arange(300), torch.arange(300) // 140)


def test_memory_does_not_grow_with_an_open_length():
    def attend(*x):
        return sdpa(*x, is_causal=True)

    queries, keys = {2: Dim("queries")}, {2: Dim("keys")}
    program = check(attend, *operands(20, 30), levels=[2], dynamic_shapes=((queries, keys, keys),))
    assert [kernel.launch.kernel for kernel in program.profile(*operands(20, 30)).kernels] == ["attention_0"]
    for sizes in ((1, 1), (1, 300), (130, 7), (65, 700)):
        assert_same(program(*(given := operands(*sizes))), attend(*given))
    assert program.memory(*operands(4096, 4096)) == program.memory(*operands(512, 512))


def test_with_shared_keys_the_open_length_lies_along_the_lanes_and_not_the_batch():
    layers = torch.nn.Sequential(torch.nn.Linear(16, 40), torch.nn.Softmax(-1), torch.nn.Linear(40, 16))
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    program = check(layers, torch.randn(2, 20, 16), levels=[2], dynamic_shapes=shapes)
    assert_same(program(x := torch.randn(3, 5, 16)), layers(x))
    (attention,) = (kernel for kernel in program.profile(x).kernels if "attention" in kernel.launch.kernel)
    assert attention.tiles == 3


def test_weights_that_are_a_result_too_are_stored():
    def both(q, k, v):
        return (weights := (q @ k.mT).softmax(-1)), weights @ v

    assert "attention" not in kernels(check(both, *operands(20, 20), levels=[2]))


def test_weights_without_an_exponential_are_no_softmax():
    def linear(q, k, v):
        gaps = (scores := q @ k.mT) - scores.amax(-1, keepdim=True)
        return gaps / gaps.sum(-1, keepdim=True) @ v

    assert "attention" not in kernels(check(linear, *operands(20, 20), levels=[2]))


def test_as_pytorch_exports_it_to_onnx():
    graph = Graph()
    q, k, v = (graph.input(name, np.float32, 3, 20, 20) for name in "qkv")
    weights = graph.Softmax(graph.Add(graph.MatMul(q, k), graph.input("mask", np.float32, 20, 20)), axis=-1)
    result = graph.MatMul(graph.Where(graph.IsNaN(weights), np.float32(0), weights), v)
    call = {name: torch.randn(3, 20, 20).numpy() for name in "qkv"} | {"mask": np.zeros((20, 20), np.float32)}
    call["mask"][4] = -np.inf
    assert kernels(graph.check([result], [call], levels=[2])) == ["attention"]


def test_from_jax():
    import jax

    q, k, v = (x.transpose(1, 2).numpy() for x in operands(40, 40))
    program = stepwell.compile(jax.nn.dot_product_attention, tuple(map(jax.numpy.asarray, (q, k, v))))
    assert "attention" in kernels(program)
    np.testing.assert_allclose(program(q, k, v), jax.nn.dot_product_attention(q, k, v), atol=1e-5)
