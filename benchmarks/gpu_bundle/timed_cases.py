"""The cases that are timed as well as checked: large matmuls, attention, and the benchmark models."""

import functools

import torch
import torch.nn.functional as F

from benchmarks import models
from benchmarks.gpu_bundle.case import Case, Example
from benchmarks.gpu_bundle.small_cases import DTYPES

MODEL_TOLERANCES = {"f32": 1e-4, "f16": 1e-2}
HEADS, TOKENS = 8, 4096


def matmul(size, dtype, is_transposed=False, candidates=0):
    """A square product. If it `is_transposed`, both operands have the depth innermost, as in a linear layer."""

    def make():
        inputs = tuple(torch.randn(size, size).to(DTYPES[dtype]) for _ in range(2))
        return Example(lambda a, b: a @ (b.T if is_transposed else b), inputs)

    name = f"matmul-{size}{'-transposed' * is_transposed}-{dtype}"
    return Case(name, make, peer="cublas", flops=2 * size**3, candidates=candidates)


def attention(dtype, features, queries=TOKENS, is_causal=False, candidates=0):
    def make():
        q, k, v = (torch.randn(1, HEADS, length, features).to(DTYPES[dtype]) for length in (queries, TOKENS, TOKENS))
        # The larger queries give a few keys most of the weight, so that a mistake in one block of keys shows.
        return Example(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=is_causal), (2 * q, k, v))

    name = f"attention-{queries}x{TOKENS}x{features}{'-causal' * is_causal}-{dtype}"
    flops = (2 if is_causal else 4) * HEADS * queries * TOKENS * features
    return Case(name, make, peer="sdpa", flops=flops, candidates=candidates)


def _model_example(name, dtype, batch):
    model, inputs = models.load(name, pretrained=False)
    inputs = (torch.cat([x] * batch) for x in inputs)
    return Example(model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs))


def model(name, dtype, batch):
    make = functools.partial(_model_example, name, DTYPES[dtype], batch)
    return Case(f"{name}-{dtype}", make, tolerance=MODEL_TOLERANCES[dtype], peer="eager", against_inductor=True)


def timed_cases(batch=1):
    """The cases that matter most come first, since the budget may cut the last."""
    return [
        matmul(4096, "f16", candidates=19),
        attention("f16", 128, candidates=9),
        attention("f16", 128, is_causal=True),
        *(model(name, dtype, batch) for dtype in ("f16", "f32") for name in models.MODELS),
        matmul(4096, "f16", is_transposed=True, candidates=9),
        matmul(4096, "bf16"),
        matmul(4096, "f32", candidates=9),
        matmul(1024, "f16", candidates=9),
        matmul(1024, "f32"),
        *(attention(dtype, 64, is_causal=is_causal) for dtype in ("f16", "f32") for is_causal in (False, True)),
        *(attention(dtype, 128, queries) for dtype in ("f16", "f32") for queries in (1, 4)),
    ]
