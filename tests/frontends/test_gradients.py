"""The backward graphs of common layers compile whole, and give eager's gradients."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, strict

import stepwell


def check_gradients(functions, *inputs):
    """All in one graph. Each function gets inputs of its own, so that no gradient hides in a sum with a larger one."""

    def together(copies):
        return [function(*own) for function, own in zip(functions, copies)]

    def run(forward):
        copies = [[x.clone().requires_grad_(x.is_floating_point()) for x in inputs] for _ in functions]
        results = forward(copies)
        torch.manual_seed(1)
        torch.autograd.backward(results, [torch.randn(result.shape) for result in results])
        return results, [[x.grad for x in own] for own in copies]

    assert_same(run(strict(together)), run(together))


def test_average_pooling():
    functions = [
        lambda x: F.avg_pool1d(x[0, 0], 4, 3, 2),
        lambda x: F.avg_pool2d(x[0], 2),
        lambda x: F.avg_pool2d(x[0], 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x[0, 0], (2, 3), (3, 1), divisor_override=5),
        lambda x: F.avg_pool3d(x, 3, (1, 2, 2), 1, ceil_mode=True),
        lambda x: F.adaptive_avg_pool2d(x[0], (3, 5)),
        lambda x: F.adaptive_avg_pool2d(x[0], (11, 4)),
        lambda x: F.adaptive_avg_pool3d(x, (2, 7, 3)),
    ]
    check_gradients(functions, torch.randn(2, 3, 5, 7, 8))


def test_max_pooling():
    functions = [
        lambda x: F.max_pool1d(x[0, 0], 3, 2, 1),
        lambda x: F.max_pool3d(x, 2, 1, dilation=2),
        lambda x: F.adaptive_max_pool2d(x[0], (3, 5)),
        lambda x: F.max_unpool2d(*F.max_pool2d(x[0], 2, return_indices=True), 2),
    ]
    check_gradients(functions, torch.randn(2, 3, 5, 7, 8))


def test_resampling():
    functions = [
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (4, 9), mode="nearest-exact"),
        lambda x: F.interpolate(x[0], 9, mode="linear"),
        lambda x: F.interpolate(x, (9, 4), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        lambda x: F.interpolate(x[None], (4, 3, 9), mode="trilinear"),
        lambda x: F.interpolate(x, (3, 9), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True),
        lambda x: F.pixel_unshuffle(x[..., :4, :6], 2),
        lambda x: F.fold(F.unfold(x, 3, padding=1), (5, 7), 3, padding=1),
    ]
    check_gradients(functions, torch.randn(2, 3, 5, 7))


def test_padding():
    functions = [
        lambda x, mode=mode, amounts=amounts: F.pad(x[(0,) * (3 - len(amounts) // 2)], amounts, mode)
        for mode in ("reflect", "replicate", "circular")
        for amounts in ((3, 1), (0, 2, 4, -1), (1, 2, 2, 1, 1, 0))
    ]
    check_gradients(functions, torch.randn(2, 2, 3, 5, 7))


@pytest.mark.parametrize(
    ("rank", "ways"),
    [
        pytest.param(
            2,
            [("bilinear", "reflection", False), ("nearest", "border", True), ("bicubic", "zeros", False)],
            marks=pytest.mark.slow,
        ),
        (3, [("bilinear", "border", True)]),
    ],
)
def test_grid_sample(rank, ways):
    functions = [lambda x, grid, way=way: F.grid_sample(x, grid, *way) for way in ways]
    check_gradients(functions, torch.randn(2, 3, *(5, 7, 4)[:rank]), torch.randn(2, *(3, 4, 2)[:rank], rank))


def test_normalization():
    functions = [
        lambda x, w, b: F.group_norm(x, 2, w, b),
        lambda x, w, b: F.layer_norm(x, (6,), w, b),
        lambda x, w, b: F.rms_norm(x, (6,), w),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: F.batch_norm(x, torch.ones(6), torch.full([6], 2.0), w, b),
        lambda x, w, b: F.local_response_norm(x, 3),
        lambda x, w, b: torch._weight_norm(x, w.view(1, 1, 1, 6), 3),
    ]
    check_gradients(functions, torch.randn(3, 6, 5, 6), torch.randn(6), torch.randn(6))


def test_losses():
    functions = [
        lambda x, y, i: F.cross_entropy(x, i, ignore_index=1, label_smoothing=0.1),
        lambda x, y, i: F.cross_entropy(x, y.softmax(1)),
        lambda x, y, i: F.nll_loss(x.T[None, :, None].contiguous(), i[None, None], y[0].detach().abs()),
        lambda x, y, i: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
        lambda x, y, i: F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none"),
        lambda x, y, i: F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
        lambda x, y, i: F.mse_loss(x, y) + F.l1_loss(x, y),
        lambda x, y, i: F.smooth_l1_loss(x, y, beta=0.5) + F.huber_loss(x, y),
        lambda x, y, i: F.triplet_margin_loss(x, y, x.flip(0)) + F.multi_margin_loss(x, i),
        lambda x, y, i: F.cosine_similarity(x, y),
    ]
    check_gradients(functions, torch.randn(7, 5), torch.randn(7, 5), torch.randint(5, (7,)))


def test_activations():
    names = "relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh softplus softsign"
    names += " logsigmoid softshrink hardshrink tanhshrink glu"
    functions = [getattr(F, name) for name in names.split()]
    check_gradients(
        [*functions, lambda x: F.prelu(x, x[0]), lambda x: F.gelu(x, approximate="tanh")], torch.randn(5, 8)
    )


def test_indexing_and_scans():
    functions = [
        lambda x, i: F.embedding(i, x, padding_idx=1),
        lambda x, i: F.embedding(i, x, scale_grad_by_freq=True),
        lambda x, i: x[i, 1:],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(1, i[0]),
        lambda x, i: x.scatter_add(0, i, x[:4, :3] ** 2),
        lambda x, i: x.index_put((i[0],), x[:3], True),
        lambda x, i: x.cumsum(1),
        lambda x, i: x.cumprod(0),
        lambda x, i: x.logcumsumexp(1),
        lambda x, i: x.topk(2).values + x.sort(0).values[:, :2],
        lambda x, i: x.unfold(1, 3, 2),
        lambda x, i: x.diagonal(1),
        lambda x, i: x.as_strided((3, 3), (2, 1), 4),
    ]
    check_gradients(functions, torch.randn(5, 7), torch.randint(5, (4, 3)))


def test_embedding_bags():
    offsets = torch.tensor([0, 3, 3, 4])
    functions = [
        lambda x, i, w: F.embedding_bag(i, x, offsets, mode="sum", per_sample_weights=w, padding_idx=2),
        lambda x, i, w: F.embedding_bag(i, x, offsets, mode="mean", padding_idx=2),
        lambda x, i, w: F.embedding_bag(i.view(3, 3), x, mode="max"),
    ]
    check_gradients(functions, torch.randn(5, 7), torch.randint(5, (9,)), torch.randn(9))


def test_distances_and_bilinear_forms():
    functions = [lambda x, y, p=p: torch.cdist(x, y, p) for p in (0.5, 1, 2, 3, torch.inf)]
    functions += [lambda x, y: F.pdist(x[0]), lambda x, y: F.bilinear(x[0], x[1], y[:4, :, None] * y[1:5, None], y[0])]
    check_gradients(functions, torch.randn(2, 5, 4), torch.randn(6, 4))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(kind):
    layer, x = kind(5, 6, bidirectional=True, batch_first=True), torch.randn(2, 3, 5)

    def run(forward):
        with torch.no_grad():
            inferred = forward(x)
        return inferred, torch.autograd.grad(forward(x)[0].square().sum(), list(layer.parameters()))

    with torch._dynamo.config.patch(allow_rnn=True):
        assert_same(run(strict(layer)), run(layer))


def test_updates_through_views():
    def update(x, transposed):
        y = x.mT * 2 if transposed else x * 2
        y[1:, ::2].mul_(x[0, 0]).tanh_()
        return y

    check_gradients([lambda x: update(x, False), lambda x: update(x, True)], torch.randn(5, 7))


def test_random_masks_of_whole_channels():
    def function(x):
        return F.dropout2d(x, 0.25), x * x.new_empty(40, 50, 1, 1).bernoulli_(0.75) / 0.75

    x = torch.ones(40, 50, 2, 3, requires_grad=True)
    results = strict(function)(x)
    assert not torch.equal(*results)
    for result in results:
        assert_same(result, (result[..., :1, :1] != 0).expand_as(x) / 0.75)
        assert abs(result.mean() - 1) < 0.05
    assert_same(torch.autograd.grad(sum(results).sum(), x)[0], sum(results))
    assert abs(stepwell.compile(lambda x: x.bernoulli(0.5), (x.detach(),))(x.detach()).mean() - 0.5) < 0.05
