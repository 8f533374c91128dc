"""Each family of kernels, on awkward shapes. These cases are checked, and not timed."""

import functools

import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn
from torch._higher_order_ops import while_loop
from torch.export import Dim

from benchmarks.gpu_bundle.case import Case, Example

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class _SideBySide(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs)]


def _layers(dtype, *pairs):
    """An example of several layers, each given with the shape of an input of its own."""
    model = _SideBySide(layer for layer, _ in pairs).to(dtype)
    return Example(model, tuple(randn(shape).to(dtype) for _, shape in pairs))


def products(dtype):
    """Operands along and across the depth, aligned and not; a batch, one row, a long sum, and many large tiles."""

    def run(a, b, c, d, e, f, g):
        return a @ b, b.T @ a.T, (a @ a.T).relu() + 1, c[:, 1:] @ c.T[1:], d @ d.mT, a[:1] @ b, e @ e.T, f @ g

    shapes = (131, 264), (264, 72), (35, 21), (3, 5, 17, 24), (7, 8200), (1544, 392), (392, 1416)
    return Example(run, tuple(randn(shape).to(dtype) for shape in shapes))


def convolutions(dtype):
    return _layers(
        dtype,
        (nn.Conv2d(3, 24, 7, 2, 3), (2, 3, 45, 51)),
        (nn.Sequential(nn.Conv2d(64, 72, 3, padding=1), nn.BatchNorm2d(72), nn.ReLU()), (1, 64, 29, 27)),
        (nn.Conv2d(40, 136, 1, 2), (3, 40, 15, 14)),
        (nn.Conv2d(16, 10, 2, dilation=2, groups=2), (1, 16, 9, 8)),
        (nn.ConvTranspose2d(8, 6, 3, 2), (1, 8, 7, 5)),
    )


def depthwise(dtype):
    return _layers(
        dtype,
        (nn.Conv2d(48, 48, 3, 1, 1, groups=48), (2, 48, 29, 31)),
        (nn.Conv2d(19, 19, 5, 2, 2, groups=19), (1, 19, 23, 17)),
        (nn.MaxPool2d(3, 2, 1), (2, 16, 21, 23)),
        (nn.AvgPool2d(2), (1, 7, 13, 12)),
    )


def rows(dtype):
    return _layers(
        dtype,
        (nn.LayerNorm(384), (37, 384)),
        (nn.RMSNorm(577, 1e-6), (5, 577)),
        (nn.GroupNorm(4, 12), (3, 12, 9, 7)),
        (nn.Softmax(-1), (301, 7)),
        (nn.LogSoftmax(-1), (3, 50257)),
    )


def columns():
    def run(a, b):
        return a.sum(0), a.amax(0), a.argmax(0), a.var(0), b.mean((0, 2)), b.softmax(0), (b > 3).any(0)

    return Example(run, (randn(3001, 76), randn(37, 5, 9)))


def elementwise():
    def run(a, b, index):
        moved = a.T * 2, torch.cat([a, b], 1), F.pad(a, (1, 2, 3, 0)), a[1:, 1:] + b[:-1, :1], a[index]
        functions = a.exp(), a.tanh(), a.erf(), (9 * a).sin(), (a.abs() + 1).log(), a.abs() ** 1.7, F.gelu(a)
        return *moved, *functions, a > 0, a.half(), a.bfloat16(), a.double().cos(), index * 2**33 // -5

    return Example(run, (randn(131, 68), randn(131, 5), randint(131, (23,))))


def scans():
    def run(a, b, counts):
        return a.cumsum(1), a.cumsum(0), b.cumsum(0), (1 + a / 100).cumprod(1), counts.cumsum(0)

    return Example(run, (randn(7, 1031), randn(300_007), randint(9, (70_001,))))


def sorts():
    def run(a, b, keys):
        return *a.sort(stable=True), *b.sort(stable=True, descending=True), keys.argsort(stable=True), b.topk(50)[0]

    return Example(run, (randn(9, 517), randn(40_009), randint(100, (5003,))))


def scatters():
    def run(table, updates, repeated, distinct, counts):
        put = table.index_put((distinct,), updates[: len(distinct)])
        largest = table[:, 0].scatter_reduce(0, repeated, updates[:, 0], "amax")
        return table.index_add(0, repeated, updates), put, largest, counts.scatter_add(0, repeated, repeated)

    inputs = randn(1009, 12), randn(20_011, 12), randint(1009, (20_011,)), torch.randperm(1009)[:301]
    return Example(run, (*inputs, randint(9, (1009,))))


def large_reductions():
    def run(a, b, counts):
        return a.sum(), a.amax(), a.argmax(), a.var(), b.sum(1), b.argmin(1), b.half().mean(), counts.sum()

    return Example(run, (rand(4_000_037), rand(3, 250_007), randint(-99, 999, (1_000_003,))))


def small_attention(dtype):
    """Remainders in every dimension, with no mask, a causal one, one from data, and heads that share their keys."""

    def run(q, k, v, bias):
        attend = F.scaled_dot_product_attention
        shared = attend(q, k[:, :2], v[:, :2], enable_gqa=True)
        return (
            attend(q, k, v),
            attend(k, k, v, is_causal=True),
            attend(q, k, v, bias),
            shared,
            attend(q[:, :, :1], k, v),
        )

    shapes = (2, 4, 77, 64), (2, 4, 203, 64), (2, 4, 203, 64), (2, 1, 77, 203)
    return Example(run, tuple(randn(shape).to(dtype) for shape in shapes))


def open_sizes():
    def run(a, b):
        return a @ b, a.half() @ b.half(), a.softmax(1), a.sum(0), a.cumsum(0), a.T + 1

    m, k, n = Dim("m"), Dim("k"), Dim("n")
    first, *others = [(randn(m, k), randn(k, n)) for m, k, n in ((5, 7, 9), (1, 2, 3), (517, 264, 131), (64, 128, 256))]
    return Example(run, first, others, ({0: m, 1: k}, {0: k, 1: n}))


def sizes_from_data():
    def run(x):
        return x[x > 0.5] * 2, (x > 1).nonzero()

    return Example(run, (randn(37, 29),))


def branch_and_loop():
    def run(x, w, steps):
        chosen = torch.cond(x.mean() > 0, lambda: (x @ w).tanh(), lambda: x.cumsum(1))
        return chosen, *while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, (y @ w).sin()), (steps * 0, x))

    first, *others = [(randn(19, 33) + mean, randn(33, 33) / 8, torch.tensor(n)) for mean, n in ((1, 5), (-1, 0))]
    return Example(run, first, others)


def updates_in_place():
    def run(cache, new, positions, total):
        cache.index_copy_(1, positions, new)
        total.mul_(0.5).add_(new.sum(1))
        return cache.sum(1) + total

    return Example(run, (randn(3, 257, 40), randn(3, 5, 40), torch.tensor([256, 0, 31, 32, 100]), randn(3, 40)))


class _Quantized(nn.Module):
    """A linear layer whose weight comes as codes of 4 or 8 bits in bytes, with a scale for each block of 32."""

    def __init__(self, depth, columns, bits):
        super().__init__()
        self.bits = bits
        self.register_buffer("codes", randint(256, (columns, depth // 32, 4 * bits), dtype=torch.uint8))
        self.register_buffer("scales", (1 + rand(columns, depth // 32, 1)) / 2 ** (bits + 3))

    def forward(self, x):
        codes = self.codes if self.bits == 8 else torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(2)
        return F.linear(x, ((codes.to(x.dtype) - 2 ** (self.bits - 1)) * self.scales).flatten(1))


def narrow_weights(dtype):
    """Each width of code, with one row and with many."""
    sizes = (1, 576, 1000), (67, 256, 136)
    return _layers(dtype, *((_Quantized(k, n, bits), (m, k)) for bits in (8, 4) for m, k, n in sizes))


def small_cases():
    """The first case also tries the linkers, so it is a simple one."""
    plain = elementwise, columns, scans, sorts, scatters, large_reductions
    cases = [
        Case(make.__name__, make) for make in (*plain, open_sizes, sizes_from_data, branch_and_loop, updates_in_place)
    ]
    for make, types in (
        (products, "f32 f16 bf16"),
        (convolutions, "f32 f16"),
        (depthwise, "f32 f16"),
        (rows, "f32 f16"),
        (small_attention, "f32 f16 bf16"),
        (narrow_weights, "f32 f16"),
    ):
        cases += [Case(f"{make.__name__}-{name}", functools.partial(make, DTYPES[name])) for name in types.split()]
    return cases
